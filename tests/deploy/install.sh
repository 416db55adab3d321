#!/usr/bin/env bash
# Installs what `pytest -m deploy` needs and this Debian machine lacks. It starts no daemon.
set -euo pipefail
cd "$(dirname "$0")/../.."

((EUID == 0)) || { echo "The deployment tests start daemons in network namespaces, which needs root." >&2; exit 2; }

missing=()
for package in curl debootstrap docker.io iproute2 iptables libnuma1 munge openssl prometheus slurm-client slurmctld slurmd; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
    # Debian starts a daemon when it installs one, unless this file forbids it.
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
        trap 'rm /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -qq || echo "Some package lists were not updated." >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=600 "${missing[@]}"
fi

# Debian has neither Compose 2 nor a Kubernetes API server.
if [[ ! -e .venv-deploy/.installed ]]; then
    command -v micromamba >/dev/null || { echo "Install micromamba, which fetches Compose and Kubernetes." >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$PWD/.venv-deploy" --channel conda-forge \
        docker-compose etcd kubernetes-client kubernetes-server kustomize
    touch .venv-deploy/.installed
fi
