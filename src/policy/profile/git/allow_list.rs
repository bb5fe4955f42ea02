//! The settings that a command may add to a repository's configuration, change or remove.

use super::remotes::UserRemotes;
use super::syntax::{Setting, parse_settings};
use crate::escape::printable;

/// Keys whose value is neither a program nor a path. A `*` stands for any subsection, or as the
/// last part, for the rest of the key.
const HARMLESS_KEYS: &[&str] = &[
    "advice.*",
    "author.email",
    "author.name",
    "branch.*.description",
    "branch.*.gh-merge-base",
    "branch.*.github-pr-base-branch",
    "branch.*.github-pr-owner-number",
    "branch.*.rebase",
    "branch.*.vscode-merge-base",
    "branch.autosetupmerge",
    "branch.autosetuprebase",
    "branch.sort",
    "color.*",
    "column.*",
    "commit.cleanup",
    "commit.verbose",
    "committer.email",
    "committer.name",
    "core.abbrev",
    "core.autocrlf",
    "core.commentchar",
    "core.compression",
    "core.eol",
    "core.filemode",
    "core.logallrefupdates",
    "core.longpaths",
    "core.precomposeunicode",
    "core.quotepath",
    "core.repositoryformatversion",
    "core.safecrlf",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.untrackedcache",
    "core.whitespace",
    "diff.algorithm",
    "diff.colormoved",
    "diff.mnemonicprefix",
    "diff.noprefix",
    "diff.renames",
    "extensions.relativeworktrees",
    "extensions.worktreeconfig",
    "fetch.prune",
    "gc.auto",
    "gc.autodetach",
    "index.sparse",
    "index.version",
    "init.defaultbranch",
    "lfs.*.access",
    "lfs.repositoryformatversion",
    "log.date",
    "log.decorate",
    "maintenance.auto",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "rebase.autosquash",
    "rebase.autostash",
    "rebase.updaterefs",
    "remote.*.followremotehead",
    "remote.*.gh-resolved",
    "remote.*.prune",
    "remote.*.tagopt",
    "rerere.autoupdate",
    "rerere.enabled",
    "status.branch",
    "status.short",
    "submodule.*.active",
    "submodule.active",
    "tag.sort",
    "user.email",
    "user.name",
    "user.useconfigonly",
];

/// Keys that run nothing, but that change the layout of a repository, what a push overwrites, or a
/// precaution of the user's. They are harmless only in a repository that is not protected. The keys
/// of a partial clone are absent, because even `git status` fetches from its remote.
const UNPROTECTED_KEYS: &[&str] = &[
    "commit.gpgsign",
    "core.bare",
    "core.ignorecase",
    "core.sharedrepository",
    "core.symlinks",
    "extensions.objectformat",
    "push.default",
    "receive.denydeletecurrent",
    "receive.denydeletes",
    "receive.denynonfastforwards",
    "remote.*.mirror",
    "tag.gpgsign",
    "uploadpack.allowanysha1inwant",
    "uploadpack.allowfilter",
];

/// Keys whose value is a URL, or the name of a remote, which git tries as a URL.
const URL_KEYS: &[&str] = &[
    "branch.*.pushremote",
    "branch.*.remote",
    "remote.*.pushurl",
    "remote.*.url",
    "remote.pushdefault",
    "submodule.*.url",
];

const REF_KEYS: &[&str] = &["branch.*.merge", "remote.*.fetch", "submodule.*.branch"];

fn matches_key(patterns: &[&str], key: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.split_once('*') {
        None => *pattern == key,
        Some((prefix, suffix)) => key
            .strip_prefix(prefix)
            .and_then(|rest| rest.strip_suffix(suffix))
            // git passes the name of a remote as an argument to other programs.
            .is_some_and(|subsection| !subsection.starts_with('-')),
    })
}

/// `user_remotes` is set if the repository is protected.
fn is_harmless(setting: &Setting, user_remotes: Option<&UserRemotes>) -> bool {
    let is_protected = user_remotes.is_some();
    let (key, value) = (&*setting.key, &*setting.text());
    match key {
        _ if matches_key(HARMLESS_KEYS, key) => true,
        _ if matches_key(URL_KEYS, key) => {
            is_harmless_url(value)
                && user_remotes.is_none_or(|remotes| remotes.allows_change(setting))
        }
        // A fetch on the host would overwrite or prune the refs at any other destination.
        _ if is_protected && matches_key(&["remote.*.fetch"], key) => {
            let destination = value.rsplit_once(':').map(|(_, destination)| destination);
            !value.starts_with('-')
                && destination.is_none_or(|name| name.starts_with("refs/remotes/"))
        }
        _ if matches_key(REF_KEYS, key) => !value.starts_with('-'),
        _ if matches_key(&["submodule.*.update"], key) => {
            matches!(value, "checkout" | "merge" | "none" | "rebase")
        }
        _ if is_protected => false,
        "core.fsmonitor" => value == "false",
        "core.hookspath" => value == "/dev/null",
        "extensions.refstorage" => matches!(value, "files" | "reftable"),
        // A push would check files out, and do so into a git directory that is not named `.git`.
        "receive.denycurrentbranch" => !value.eq_ignore_ascii_case("updateInstead"),
        _ => matches_key(UNPROTECTED_KEYS, key),
    }
}

/// Whether git handles `url` without a remote helper that the URL selects, and passes ssh no host
/// that could be an option or shell syntax.
fn is_harmless_url(url: &str) -> bool {
    let is_plain_authority = |authority: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"+-.:@[]_".contains(&byte);
        authority.bytes().all(is_plain)
            && !authority.split(['@', '[']).any(|part| part.starts_with('-'))
    };
    if url.starts_with('-') || url.contains(char::is_control) {
        return false;
    }
    let Some((prefix, rest)) = url.split_once(':') else { return true };
    match (prefix, rest.strip_prefix("//")) {
        // In a path, git still takes the text in `@[...]` for a host.
        _ if prefix.contains('/') => !url.contains('['),
        ("file" | "http" | "https", Some(_)) => true,
        ("git" | "ssh", Some(rest)) => {
            let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
            // git decodes `%` escapes before it looks for the brackets.
            is_plain_authority(authority) && !path.contains(['[', '%'])
        }
        (_, Some(_)) => false,
        (_, None) => is_plain_authority(prefix) && !rest.starts_with(':') && !url.contains('['),
    }
}

/// Checks that replacing the configuration text `old` with `new` changes only harmless settings.
/// The others must keep their values and their order. The error is the reason for the user.
///
/// The parser agrees with git's on valid text. On invalid text git fails at the first error, having
/// seen only settings that precede it.
pub(super) fn check_config_change(
    old: &[u8],
    new: &[u8],
    user_remotes: Option<&UserRemotes>,
) -> Result<(), String> {
    // git truncates a key at a NUL, so `[core "pager\0"] x` would set `core.pager`.
    if new.contains(&0) {
        return Err("the configuration contains a NUL byte".into());
    }
    let [old, new] = [old, new].map(|text| {
        let mut settings = parse_settings(text);
        settings.retain(|setting| !is_harmless(setting, user_remotes));
        settings
    });
    let index = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let added = new.get(index).filter(|setting| !old[index..].contains(setting));
    match (added, old.get(index)) {
        (Some(setting), _) if matches_key(URL_KEYS, &setting.key) && is_harmless(setting, None) => {
            Err(format!(
                "`{}` could redirect a push from the host, so it can be set only there",
                printable(&setting.key)
            ))
        }
        (Some(setting), _) => Err(format!(
            "`{}` with this value is not among the settings that are known to be harmless",
            printable(&setting.key)
        )),
        (None, Some(setting)) => {
            Err(format!("`{}` can be removed or moved only on the host", printable(&setting.key)))
        }
        (None, None) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_urls_without_a_helper_or_an_option_are_harmless() {
        let harmless = "origin . ../lib /a/b:c file:///a https://u%40x@example.org/a \
                        git@example.org:a/b.git ssh://git@[::1]:22/a git://example.org/a";
        harmless.split(' ').for_each(|url| assert!(is_harmless_url(url), "{url}"));
        let harmful = "ext::sh fd::3 x://a -oX ssh://-oX/a ssh://u@-oX/a ssh://%2doX/a u@-oX:a \
                       ssh://`x`/a $(x):a [-oX]:a a:b@[`x`]:c ssh://a/@%5b`x`%5d/b https://a\nb";
        harmful.split(' ').for_each(|url| assert!(!is_harmless_url(url), "{url}"));
    }

    #[test]
    fn other_settings_keep_their_values_and_order() {
        let old = "[core]\npager = a\n[user]\nname = x\n[include]\npath = b\n";
        let remotes = UserRemotes::parse(old.as_bytes(), true);
        let check = |new: &str| check_config_change(old.as_bytes(), new.as_bytes(), Some(&remotes));
        assert_eq!(check("[core]pager=a\n[include]path=b\n[user]email=y"), Ok(()));
        for (new, key) in [
            ("[core]pager=c\n[include]path=b", "core.pager"),
            ("[include]path=b\n[core]pager=a", "core.pager"),
            ("[core]pager=a", "include.path"),
            ("[core]pager=a\n[include]path=b\n[core]pager=a", "core.pager"),
            ("[core]pager=a\n[include]path=b\n[core]bare", "core.bare"),
            ("[core]pager=a\n[include]path=b\n[color \"\0\"]a", "NUL"),
        ] {
            assert!(check(new).unwrap_err().contains(key), "{new}");
        }
    }
}
