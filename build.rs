//! Sets the link arguments of the executables, and `cfg(test_hooks)`.
//!
//! `cfg(test_hooks)` lets this crate's tests cap the Landlock ABI and run a callback between the
//! steps of a dispatch. It is not a Cargo feature, so `--all-features` cannot enable it.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=PINFOLD_TEST_HOOKS");
    let env_equals = |name, expected| env::var(name).is_ok_and(|actual| actual == expected);
    // `cargo install --path .` also reads .cargo/config.toml, but builds with the release profile.
    if env_equals("PINFOLD_TEST_HOOKS", "1") && env_equals("PROFILE", "debug") {
        println!("cargo::rustc-cfg=test_hooks");
    }
    let is_static =
        env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if env_equals("CARGO_CFG_TARGET_ENV", "gnu") && !is_static {
        if env_equals("CARGO_FEATURE_CLI", "1") {
            link_unwinder_statically();
        }
        if env_equals("CARGO_FEATURE_STAGE", "1") {
            link_stage_statically()?;
        }
    }
    Ok(())
}

/// Each run starts `pinfold` twice, as the CLI and as the stage, and loading `libgcc_s` takes about
/// a fifth of each start-up.
fn link_unwinder_statically() {
    println!(
        "cargo::rustc-link-arg-bin=pinfold=-Wl,--push-state,--whole-archive,-lgcc_eh,--pop-state"
    );
}

/// Links only `pinfold-stage` statically. `crt-static` would apply to every target of the build,
/// and `pinfold` needs the dynamic C library for the host's name service modules.
///
/// rustc asks the linker for shared libraries, so linker scripts of the same names, earlier in the
/// search path, substitute the archives.
fn link_stage_statically() -> io::Result<()> {
    let directory = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("static");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("libc.so"), "GROUP(-l:libc.a -lgcc_eh -lgcc)")?;
    fs::write(directory.join("libgcc_s.so"), "INPUT(-lgcc_eh)")?;
    for library in ["dl", "m", "pthread", "rt", "util"] {
        fs::write(directory.join(format!("lib{library}.so")), format!("INPUT(-l:lib{library}.a)"))?;
    }
    println!("cargo::rustc-link-arg-bin=pinfold-stage=-L{}", directory.display());
    println!("cargo::rustc-link-arg-bin=pinfold-stage=-static-pie");
    Ok(())
}
