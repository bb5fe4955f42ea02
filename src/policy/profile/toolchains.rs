//! Locates each language's toolchain from the caller's environment, never from project files.

use std::path::Path;

use super::builder::{ProfileBuilder, list_subdirectories, read_text};
use super::cargo_config::list_secret_free_files;
use crate::access::Access::Read;
use crate::error::Result;
use crate::policy::Net;

pub(super) fn apply_rust_profile(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    let rustup = builder.locate_install_dir("RUSTUP_HOME", "~/.rustup")?;
    builder.set_variable("RUSTUP_HOME", rustup);
    let cargo = builder.locate_install_dir("CARGO_HOME", "~/.cargo")?;
    // cargo reads these from any project beneath the home, and fails on one that it cannot open.
    for config in ["config.toml", "config"].map(|name| cargo.join(name)) {
        for file in list_secret_free_files(&config) {
            builder.grant(Read, builder.resolve_anchor_prefix(&file));
        }
    }
    if net.is_offline() {
        builder.set_variable("CARGO_NET_OFFLINE", "true");
        let has_downloads =
            |home: &Path| ["registry/cache", "git/db"].iter().any(|name| home.join(name).exists());
        if has_downloads(&cargo) && !has_downloads(&builder.expand_path("${project_cache}/cargo")?)
        {
            builder.grant(Read, cargo.join("registry"));
            builder.grant(Read, cargo.join("git"));
            builder.set_variable("CARGO_HOME", cargo);
        }
    }
    Ok(())
}

pub(super) fn apply_python_profile(builder: &mut ProfileBuilder) -> Result<()> {
    let pyenv = builder.locate_install_dir("PYENV_ROOT", "~/.pyenv")?;
    let uv = builder.locate_install_dir("UV_PYTHON_INSTALL_DIR", "${xdg_data}/uv/python")?;
    // Only those that exist are denied, since a deny starts the broker.
    for python in list_subdirectories(&pyenv.join("versions")).chain(list_subdirectories(&uv)) {
        for prefix in list_subdirectories(&python.join("envs")).chain([python]) {
            for settings in ["pip.conf", ".condarc"].map(|name| prefix.join(name)) {
                if settings.exists() && !builder.is_granted_by_user(Read, &settings) {
                    builder.deny(settings);
                }
            }
        }
    }
    builder.set_variable("PYENV_ROOT", pyenv);
    builder.set_variable("UV_PYTHON_INSTALL_DIR", uv);
    if let Some(venv) = builder
        .read_path_variable("VIRTUAL_ENV")
        .filter(|dir| !builder.is_granted_by_user(Read, dir))
    {
        // The venv's root is not granted, because it can contain a pip.conf.
        for name in ["pyvenv.cfg", "bin", "include", "lib", "lib64", "share"] {
            builder.grant(Read, venv.join(name));
        }
    }
    Ok(())
}

pub(super) fn apply_go_profile(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    let gopath = builder.locate_install_dir("GOPATH", "~/go")?;
    if let Some(root) =
        builder.read_path_variable("GOROOT").filter(|root| root.join("pkg/tool").is_dir())
    {
        builder.grant(Read, root);
    }
    if net.is_offline() {
        builder.set_variable("GOPROXY", "off");
        let modules =
            builder.read_path_variable("GOMODCACHE").unwrap_or_else(|| gopath.join("pkg/mod"));
        let has_downloads = |cache: &Path| cache.join("cache/download").exists();
        if has_downloads(&modules)
            && !has_downloads(&builder.expand_path("${project_cache}/go/mod")?)
        {
            builder.grant(Read, &modules);
            builder.set_variable("GOMODCACHE", modules);
        }
    }
    Ok(())
}

/// Grants the CA bundles that the caller's environment names, unless one contains a private key.
pub(super) fn grant_certificates(builder: &mut ProfileBuilder) {
    for name in [
        "SSL_CERT_FILE",
        "GIT_SSL_CAINFO",
        "CARGO_HTTP_CAINFO",
        "PIP_CERT",
        "REQUESTS_CA_BUNDLE",
        "NODE_EXTRA_CA_CERTS",
    ] {
        let is_public = |text: String| !text.contains("PRIVATE KEY");
        if let Some(file) =
            builder.read_path_variable(name).filter(|path| read_text(path).is_some_and(is_public))
        {
            builder.grant(Read, &file);
            builder.set_variable(name, file);
        }
    }
}
