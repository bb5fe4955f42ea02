#!/usr/bin/env bash
# Installs the peer sandboxes that pinfold is compared with into DIR/bin, skipping installed ones.
#
#   benches/peers.sh [DIR]
#
# Needs Debian, with cargo, npm, python3-venv, cc and patchelf. Nothing is installed system-wide.
set -euo pipefail
umask 022 # The benchmark runs these as an ordinary user.

dir=$(realpath -m "${1:-/var/tmp/pinfold-peers}")
bin=$dir/bin
floor_source=$(dirname "$0")/floor.c

# Runs apt-get on Debian sid with a private state directory, leaving the system's state unchanged.
run_sid_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$dir/apt/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State="$dir/apt" -o Dir::State::Status=/dev/null -o Dir::Cache="$dir/apt" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# install_from_sid NAME PROGRAM PACKAGE...: unpacks the packages and installs PROGRAM as NAME.
install_from_sid() {
    local name=$1 program=$dir/sid/usr/bin/$2 mirror deb libs loader
    shift 2
    # shellcheck disable=SC2016 # apt expands this itself.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    mkdir -p "$dir/apt/lists/partial"
    echo "deb ${mirror:?no Debian mirror is known; run apt-get update} sid main" >"$dir/apt/sources.list"
    run_sid_apt update
    (cd "$dir/apt" && run_sid_apt download libc6 "$@")
    for deb in "$dir"/apt/*.deb; do
        dpkg-deb -x "$deb" "$dir/sid"
        rm "$deb"
    done
    # Sid's programs need a newer libc than a stable release has, and a wrapper script would add to
    # the measured time. RPATH, unlike RUNPATH, also applies to transitive dependencies.
    if loader=$(patchelf --print-interpreter "$program" 2>/dev/null); then
        libs=$dir/sid/usr/lib/$(cc -print-multiarch)
        patchelf --set-interpreter "$libs/${loader##*/}" "$program"
        patchelf --force-rpath --set-rpath "$libs" "$program"
    fi
    install "$program" "$bin/$name"
}

install_from_crates() {
    cargo install --locked --no-default-features --root "$dir" "$@"
}

# The package's entry point is a Node script. Symlink the native binary instead, so that Node's
# start-up is not measured.
install_codex_from_npm() {
    local native
    npm install --prefix "$dir/npm" --ignore-scripts --no-audit --no-fund @openai/codex
    native=$(find "$dir/npm" -type f -path '*/vendor/*' -name codex -print -quit)
    ln -sfr "${native:?the package contains no native binary}" "$bin/codex"
}

# It also needs socat and ripgrep at run time.
install_srt_from_npm() {
    npm install --prefix "$dir/npm" --ignore-scripts --no-audit --no-fund @anthropic-ai/sandbox-runtime
    ln -sfr "$dir/npm/node_modules/.bin/srt" "$bin/srt"
}

install_from_pypi() {
    /usr/bin/python3 -m venv "$dir/venv"
    "$dir/venv/bin/pip" install --quiet --upgrade --target "$dir/python" "$@"
}

command -v patchelf >/dev/null || { echo "peers.sh: install patchelf first" >&2; exit 1; }
mkdir -p "$bin"

[[ $bin/floor -nt $floor_source ]] || cc -O2 -Wall -Wextra -static -o "$bin/floor" "$floor_source"
[[ -x $bin/bwrap-0.13 ]] || install_from_sid bwrap-0.13 bwrap bubblewrap libcap2 libselinux1 libpcre2-8-0
[[ -x $bin/landrun ]] || install_from_sid landrun landrun landrun
[[ -x $bin/codex ]] || install_codex_from_npm
[[ -x $bin/srt ]] || install_srt_from_npm
[[ -x $bin/sandlock ]] || install_from_crates sandlock-cli --features cow
[[ -x $bin/nono ]] || install_from_crates nono-cli
[[ -d $dir/python/nono_py && -d $dir/python/sandlock ]] || install_from_pypi nono-py sandlock

# Sid's version changes over time, so check that it still matches the file name.
[[ $("$bin/bwrap-0.13" --version) == "bubblewrap 0.13."* ]] ||
    { echo "peers.sh: $bin/bwrap-0.13 is not bubblewrap 0.13" >&2; exit 1; }
echo "Installed the peers in $bin"
