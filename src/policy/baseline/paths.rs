//! The baseline's paths, for the layouts of Debian, Fedora, Arch, Alpine and NixOS.
//!
//! Each list is separated by whitespace, and a component may have one `*`. A path that exists adds to
//! the start-up time of every jail. A directory adds most, since it needs a mount on every arm that
//! has mounts, so the files of a small directory are listed instead if no program lists it.

/// Programs, libraries, and the data that the kernel publishes.
pub(super) const SYSTEM: &str = "
    /usr /bin /sbin /lib /lib32 /lib64 /libx32
    /sys/devices/system /sys/fs/cgroup /sys/kernel/mm/transparent_hugepage";

/// The data that packages generate. A policy may grant writing to `/var/cache` or `/var/lib` without
/// giving control of the system, so a symlink at one of these paths is not trusted.
pub(super) const PACKAGE_DATA: &str = "
    /var/cache/fontconfig /var/cache/man
    /var/lib/alternatives /var/lib/dpkg /var/lib/gems /var/lib/ghc /var/lib/ghostscript
    /var/lib/pacman/local /var/lib/rpm /var/lib/texmf";

/// The package stores of NixOS and Guix. One is granted only if `/bin/sh` is in it.
pub(super) const STORES: [&str; 2] = ["/nix/store", "/gnu/store"];

/// The symlinks through which programs and configuration are found in a store.
pub(super) const STORE_SYMLINKS: &str = "
    /etc/profiles /etc/static /nix/var/nix/profiles/default /run/current-system /run/opengl-driver";

/// Entries of `/etc` whose format has no place for a secret.
pub(super) const ETC_PUBLIC: &str = "
    *-release TZ alternatives debian_version group hostname hosts ld-musl-*.path ld.so.cache
    locale.conf localtime magic mime.types mtab networks
    nsswitch.conf papersize passwd protocols rpc services shells terminfo/* timezone";

/// Entries of `/etc` in which an administrator may keep a secret, in a file that other users cannot
/// read: a TLS key next to the certificates, or the JVM's `jmxremote.password`.
pub(super) const ETC_WORLD_READABLE: &str = "
    ca-certificates/extracted ca-certificates/trust-source crypto-policies gnutls/config
    pki/ca-trust/extracted pki/ca-trust/source pki/java/cacerts pki/tls/cert.pem pki/tls/certs
    pki/tls/openssl.cnf pki/tls/openssl.d
    ssl/ca-bundle.pem ssl/cert.pem ssl/certs ssl/certs/ca-bundle.crt ssl/certs/ca-certificates.crt
    ssl/openssl.cnf

    apk/arch apk/world dpkg rpm

    ImageMagick-* fonts ghostscript groff/* man.conf man_db.conf manpath.config texmf xml

    chromium-flags.conf chromium.d chromium/chromium.conf chromium/master_preferences
    emacs gdb/gdbinit gdbinit gdbinit.d inputrc nanorc vim/vimrc vimrc

    R/Makeconf R/Renviron R/ldpaths ocamlfind.conf python3*/sitecustomize.py
    ant.conf java java*-openjdk m2.conf maven/logging/* maven/m2.conf maven/toolchains.xml";

/// Entries of `/etc` that can contain a credential even if every user can read them.
pub(super) const ETC_CREDENTIAL_FREE: &str = "
    bash.bashrc bashrc mavenrc profile tmux.conf zprofile zsh zshenv zshrc
    gitconfig makepkg.conf pacman.conf wgetrc
    R/Rprofile.site php.d php/*/cli/conf.d php/*/mods-available php/conf.d php8*/conf.d";

/// The global settings of an npm or a pip that is installed under `/usr`. Both run without them.
pub(super) const SYSTEM_SETTINGS: [&str; 4] =
    ["/usr/etc/npmrc", "/usr/local/etc/npmrc", "/usr/local/pip.conf", "/usr/pip.conf"];

pub(crate) const ETC_WITH_NETWORK: &[&str] = &["gai.conf", "host.conf", "resolv.conf"];

/// The standard devices besides `/dev/null`, which needs no grant.
pub(crate) const DEVICES: [&str; 5] =
    ["/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// The kernel needs the right to execute a program's loader, so an `exec` list includes these.
pub(super) const LOADERS: &[&str] = &[
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/lib/ld-musl-x86_64.so.1",
    "/lib/ld-musl-aarch64.so.1",
];
