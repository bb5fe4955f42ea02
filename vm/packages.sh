# shellcheck shell=bash
# Functions that download Debian packages into a cache without modifying the host's apt state.

set -euo pipefail
shopt -s inherit_errexit
umask 022
PATH=$PATH:/usr/sbin:/sbin
# The guests' architecture, by its name in Debian and by its name in qemu and the toolchains.
architecture=${PINFOLD_VM_ARCH:-amd64}
machine=${architecture/amd64/x86_64}
machine=${machine/arm64/aarch64}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pinfold
[[ $architecture == amd64 ]] || cache+=/$architecture
require_packages=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../scripts/require-packages
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

print_status() { echo "vm: $*" >&2; }
die() { print_status "$@"; exit 1; }
get_os_release_field() { sed -n "s/^$1=//p" /etc/os-release; }

# find_mirror [-security]: prints the URL of Debian's archive, or of its security archive.
find_mirror() {
    local suffix=${1:-} suites
    if [[ ${PINFOLD_DEBIAN_MIRROR:-} ]]; then
        echo "${PINFOLD_DEBIAN_MIRROR%/}$suffix"
        return
    fi
    suites="($(get_os_release_field VERSION_CODENAME)|stable|oldstable|testing)$suffix"
    # shellcheck disable=SC2016 # apt expands these.
    apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' 'Component: main' |
        sed -En "s/^$suites (.*debian.*)/\2/p" | sed -n 1p | grep . && return
    # Ubuntu's apt sources list no Debian archive, but debootstrap has a default one.
    "$require_packages" /usr/sbin/debootstrap:debootstrap
    sed -En "s,^DEF_MIRROR=\"(.*/debian)\"$,\1$suffix,p" /usr/sbin/debootstrap | grep . ||
        die "found no debian$suffix mirror: set PINFOLD_DEBIAN_MIRROR to one ending in /debian"
}

# use_suite SUITE: sets the array `apt` to options that restrict apt to SUITE, its release and that
# release's security updates, with no package installed. Each suite has a separate state directory,
# so that a retired suite does not break the others.
use_suite() {
    local release=${1%-backports} state=$cache/apt/$1 main security
    apt=(-qq -c "$state/apt.conf")
    [[ -d $state && $(find "$state" -maxdepth 1 -name updated -mmin -60) ]] && return
    main=$(find_mirror)
    security=$(find_mirror -security)
    mkdir -p "$state"/{lists/partial,none}
    : >"$state/status"
    printf "deb [signed-by=$keyring] %s %s main\n" \
        "$main" "$release" "$security" "$release-security" "$main" "$1" | sort -u >"$state/sources.list"
    cat >"$state/apt.conf" <<END
#clear APT::Update;
#clear APT::Architectures;
#clear APT::Default-Release;
#clear Acquire::IndexTargets::deb::DEP-11;
APT { Architecture "$architecture"; Install-Recommends "false"; Sandbox::User "$(id -un)"; };
Acquire { Languages "none"; Retries "3"; };
Dir::Cache "$state" { pkgcache "pkgcache.bin"; };
Dir::State { lists "$state/lists"; status "$state/status"; extended_states "$state/extended_states"; };
Dir::Etc { sourcelist "$state/sources.list"; sourceparts "$state/none"; };
Dir::Etc { preferences "/dev/null"; preferencesparts "$state/none"; };
END
    apt-get "${apt[@]}" --error-on=any update >&2
    touch "$state/updated"
}

# unpack_packages DIRECTORY: extracts ./*.deb into DIRECTORY without running maintainer scripts.
unpack_packages() {
    local deb
    mkdir -p "$1"
    for deb in ./*.deb; do
        dpkg-deb --fsys-tarfile "$deb" | tar -xp --no-same-owner --keep-directory-symlink -C "$1"
        rm "$deb"
    done
}

# get_cached NAME COMMAND...: prints the path of cache entry NAME. On a miss, COMMAND first runs in
# a temporary directory and populates `out`, which is then renamed atomically to the entry.
get_cached() (
    entry=$cache/$1
    if [[ ! -d $entry ]]; then
        mkdir -p "$cache"
        exec 9>"$cache/lock"
        flock 9
    fi
    # Another process may have created the entry while this one waited for the lock.
    if [[ ! -d $entry ]]; then
        scratch=$(mktemp -d "$cache/scratch.XXXXXX")
        trap 'rm -rf "$scratch"' EXIT
        cd "$scratch"
        mkdir out
        "${@:2}" >&2
        mv out "$entry"
    fi
    echo "$entry"
)
