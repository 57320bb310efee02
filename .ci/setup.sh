# Sourced by .ci/run and .ci/full: goes to the root, and installs the checks' tools under target/tools.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CARGO_INCREMENTAL=0 PIP_DISABLE_PIP_VERSION_CHECK=1

step() {
    printf '\n== %s (at %d s)\n' "$*" "$SECONDS"
    "$@"
}

# Runs each executable file in a folder.
run_all() {
    for check in "$1"/*; do
        if [[ -f $check && -x $check ]]; then step "$check"; fi
    done
}

# Installs those of these Debian packages that are missing.
need_packages() {
    dpkg --status "$@" &> /dev/null && return
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --no-install-recommends "$@" > /dev/null
}
export -f need_packages

tools=$PWD/target/tools
export PATH=$tools/bin:$PATH
[[ -x $tools/bin/python ]] || python3 -m venv "$tools"
step pip install --quiet mypy ruff $(printf -- '-r %s ' .ci/checks/*.requirements.txt)
command -v cargo-fuzz > /dev/null || step cargo install --quiet --locked --debug --root "$tools" cargo-fuzz --version ^0.13
