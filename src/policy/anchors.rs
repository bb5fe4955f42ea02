//! Path variables such as `${cwd}`, and the trusted directories (anchors) that they expand to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rustix::process::getuid;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::escape::printable;
use crate::lossless::nested::Lossless;
use crate::path::{ResolutionTrace, is_normalized, join_nonempty, path_bytes, resolve_directory};
use crate::spelling::find_closest_match;

const VARIABLE_NAMES: [&str; 7] =
    ["cwd", "home", "tmp", "xdg_config", "xdg_cache", "xdg_data", "project_cache"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Anchor {
    /// The absolute path as the caller gave it, with symlinks unresolved.
    #[serde(with = "crate::lossless")]
    pub given: PathBuf,
    #[serde(with = "crate::lossless")]
    pub real_path: PathBuf,
    #[serde(with = "crate::lossless::nested")]
    pub trace: ResolutionTrace,
}

impl Lossless for ResolutionTrace {
    type Encoded = (Vec<(OsString, OsString)>, [Vec<OsString>; 3]);

    fn encode(&self) -> Self::Encoded {
        let paths = [&self.alternate_paths, &self.dot_dot_directories, &self.unresolved_paths];
        (self.symlinks.encode(), paths.map(Lossless::encode))
    }

    fn decode((symlinks, paths): Self::Encoded) -> ResolutionTrace {
        let [alternate_paths, dot_dot_directories, unresolved_paths] = Lossless::decode(paths);
        let symlinks = Lossless::decode(symlinks);
        ResolutionTrace { symlinks, alternate_paths, dot_dot_directories, unresolved_paths }
    }
}

/// Each anchor, resolved once. A failure is reported only if the policy uses that anchor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Anchors {
    pub cwd: Result<Anchor, String>,
    pub home: Result<Anchor, String>,
    pub tmp: Result<Anchor, String>,
    /// `XDG_CONFIG_HOME`, `XDG_CACHE_HOME` and `XDG_DATA_HOME`.
    #[serde(with = "crate::lossless::nested")]
    xdg: [Option<PathBuf>; 3],
}

impl Default for Anchors {
    fn default() -> Anchors {
        let unset = || Err("the sandbox has no grants".into());
        Anchors { cwd: unset(), home: unset(), tmp: unset(), xdg: Default::default() }
    }
}

impl Anchors {
    pub(super) fn find(cwd: Option<PathBuf>, home: Option<PathBuf>) -> Anchors {
        let read_path =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let read_passwd_home =
            || nix::unistd::User::from_uid(getuid().as_raw().into()).ok()?.map(|user| user.dir);
        // The XDG variables describe this process's home, so they do not apply to another `home`.
        let xdg = ["XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"]
            .map(|name| read_path(name).filter(|_| home.is_none()));
        Anchors {
            cwd: match cwd {
                Some(_) => resolve_anchor("working directory", cwd),
                None => resolve_current_directory(read_path("PWD")),
            },
            home: resolve_anchor(
                "home directory",
                home.or_else(|| read_path("HOME")).or_else(read_passwd_home),
            ),
            tmp: resolve_anchor("temporary directory", read_path("TMPDIR").or(Some("/tmp".into()))),
            xdg,
        }
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &Anchor)> {
        let anchors = [("cwd", &self.cwd), ("home", &self.home), ("tmp", &self.tmp)];
        anchors.into_iter().filter_map(|(name, anchor)| Some((name, anchor.as_ref().ok()?)))
    }

    /// Splits `text` into its base directory, which is never a pattern, and the remainder.
    pub(crate) fn split<'a>(&self, text: &'a [u8]) -> Result<(PathBuf, &'a [u8]), String> {
        let end = text.iter().position(|&b| b == b'/').unwrap_or(text.len());
        let (first, rest) = (&text[..end], text.get(end + 1..).unwrap_or_default());
        let variable =
            first.strip_prefix(b"${").map(|name| name.strip_suffix(b"}").unwrap_or(first));
        Ok(match (first, variable) {
            (b"", _) if !text.is_empty() => ("/".into(), rest),
            (b"~", _) => (self.expand("home")?, rest),
            (_, Some(name)) => (self.expand(&String::from_utf8_lossy(name))?, rest),
            _ => (self.expand("cwd")?, text),
        })
    }

    /// Expands `path` to an absolute path, keeping `.`, `..` and a trailing slash.
    pub(crate) fn absolute(&self, path: &Path) -> Result<PathBuf, String> {
        let (base, rest) = self.split(path_bytes(path))?;
        let rest = &rest[rest.iter().take_while(|&&b| b == b'/').count()..];
        Ok(join_nonempty(&base, crate::path::path_from_bytes(rest)))
    }

    /// Whether `text` begins with a known path variable.
    pub(super) fn starts_with_variable(text: &[u8]) -> bool {
        let first = text.split(|&b| b == b'/').next().unwrap_or_default();
        VARIABLE_NAMES.iter().any(|name| first == format!("${{{name}}}").as_bytes())
    }

    fn expand(&self, variable: &str) -> Result<PathBuf, String> {
        let real_path = |anchor: &Result<Anchor, String>| {
            anchor.as_ref().map(|anchor| anchor.real_path.clone()).map_err(String::clone)
        };
        let xdg = |index: usize, default| match (&self.xdg[index], &self.home) {
            (None, home) => Ok(real_path(home)?.join(default)),
            (Some(dir), _) if dir.to_str().is_none() => {
                Err(format!("the directory {} is not Unicode", printable(dir)))
            }
            (Some(dir), Ok(home)) => Ok(dir
                .strip_prefix(&home.given)
                .map_or(dir.clone(), |rest| join_nonempty(&home.real_path, rest))),
            (Some(dir), Err(_)) => Ok(dir.clone()),
        };
        match variable {
            "cwd" => real_path(&self.cwd),
            "home" => real_path(&self.home),
            "tmp" => real_path(&self.tmp),
            "xdg_config" => xdg(0, ".config"),
            "xdg_cache" => xdg(1, ".cache"),
            "xdg_data" => xdg(2, ".local/share"),
            "project_cache" => {
                let cwd_digest = Sha256::digest(path_bytes(&real_path(&self.cwd)?));
                Ok(self.expand("xdg_cache")?.join("pinfold").join(hex::encode(&cwd_digest[..12])))
            }
            _ => Err(format!(
                "unknown variable `{}`; did you mean `${{{}}}`?",
                printable(variable),
                find_closest_match(variable, VARIABLE_NAMES)
            )),
        }
    }
}

/// A shell keeps in `PWD` the symlinks through which it entered the working directory. They are
/// used only if they still resolve to it, so the variable cannot change what is granted.
fn resolve_current_directory(logical_path: Option<PathBuf>) -> Result<Anchor, String> {
    let resolve = |path| resolve_anchor("working directory", path);
    let physical = resolve(std::env::current_dir().ok())?;
    let logical = logical_path
        .filter(|path| *path != physical.real_path && is_normalized(path))
        .and_then(|path| resolve(Some(path)).ok());
    Ok(logical.filter(|logical| logical.real_path == physical.real_path).unwrap_or(physical))
}

fn resolve_anchor(description: &str, given: Option<PathBuf>) -> Result<Anchor, String> {
    let given = given.ok_or_else(|| format!("cannot determine the {description}"))?;
    let describe = |reason: &dyn std::fmt::Display| {
        format!("the {description} {} {reason}", printable(&given))
    };
    let describe_failure =
        |errno: std::io::Error| describe(&format!("cannot be resolved: {errno}"));
    let absolute = std::path::absolute(&given).map_err(describe_failure)?;
    let resolved = resolve_directory(&absolute).map_err(|errno| describe_failure(errno.into()))?;
    if resolved.real_path.to_str().is_none() {
        return Err(describe(&"is not Unicode"));
    }
    Ok(Anchor { given: absolute, real_path: resolved.real_path, trace: resolved.trace })
}
