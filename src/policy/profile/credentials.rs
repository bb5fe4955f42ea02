//! Heuristics that detect credentials in configuration files that tools must read. They prefer
//! false positives.

const KEYWORDS: [&str; 7] =
    ["token", "password", "smtppass", "secret", "apikey", "extraheader", "authorization"];

/// Whether any of the heuristics matches `text`, comments included.
pub(in crate::policy) fn may_contain_credential(text: &str) -> bool {
    [has_credential_keyword, has_url_credential, has_proxy_credential, has_key_assignment]
        .iter()
        .any(|detect| detect(text))
}

/// Whether `text` sets a variable such as `SERVICE_API_KEY`, or npm's `_auth`.
fn has_key_assignment(text: &str) -> bool {
    ["_KEY=", "_PASS=", "_PAT=", "_auth=", "_auth ="].iter().any(|suffix| text.contains(suffix))
}

/// Whether `text` contains a keyword such as `password`.
pub(super) fn has_credential_keyword(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    KEYWORDS.iter().any(|word| text.contains(word))
}

/// Whether `text` has a URL with a query or a user. A token is often passed as the user name,
/// except for ssh.
pub(super) fn has_url_credential(text: &str) -> bool {
    text.match_indices("://").any(|(offset, separator)| {
        let url = text[offset + separator.len()..]
            .split([' ', '\n', '"', '\''])
            .next()
            .unwrap_or_default();
        let user = url.split('/').next().and_then(|authority| authority.rsplit_once('@'));
        url.contains('?')
            || user.is_some_and(|(user, _)| user.contains(':') || !text[..offset].ends_with("ssh"))
    })
}

/// Whether a proxy's address, which needs no scheme, has a password.
pub(super) fn has_proxy_credential(text: &str) -> bool {
    text.lines().any(|line| line.contains("proxy") && line.contains('@'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_with_a_user_or_a_query_counts_as_a_credential() {
        for url in ["https://t@h/r", "a = 'http://u:p@h'", "ssh://u:p@h", "https://h/r?key=1"] {
            assert!(has_url_credential(url), "{url}");
        }
        for url in ["https://h/@scope/r", "ssh://git@h/r", "git@h:r", "https://h a@b"] {
            assert!(!has_url_credential(url), "{url}");
        }
    }
}
