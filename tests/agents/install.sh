#!/usr/bin/env bash
# Installs what `make test-agents` needs: each script in install.d, from the repository's root.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/../.."
for script in tests/agents/install.d/*.sh; do
    bash -euo pipefail "$script"
done
