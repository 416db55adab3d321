# Docker, as the deployment tests install it, and bubblewrap.
tests/deploy/install.sh
if ! command -v bwrap >/dev/null; then
    apt-get update -qq || echo "Some package lists were not updated." >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=600 bubblewrap
fi
