//! Checks that a deny pattern matches its own text, every path that it matches as a grant, and
//! those paths in upper case. The input is a pattern, a NUL byte and a path, both relative to an
//! empty directory.
#![no_main]

use std::sync::LazyLock;

use pinfold::{Access, Guard, Policy};

static EMPTY_DIRECTORY: LazyLock<tempfile::TempDir> =
    LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((pattern, path)) = input.split_once('\0') else { return };
    if input.split(['/', '\0']).any(|component| component == "..") || path.contains('\0') {
        return;
    }
    let to_relative = |text: &str| format!("./{text}");
    let policy = Policy::new().system(false).cwd(EMPTY_DIRECTORY.path());
    let build_guard = |policy: Policy| Guard::new(&policy.freeze().ok()?).ok();
    let is_readable =
        |guard: &Guard, path: &str| guard.check(Access::Read, to_relative(path)).is_ok();

    let Some(deny_guard) = build_guard(policy.clone().read(".").deny(to_relative(pattern))) else {
        return;
    };
    assert!(!is_readable(&deny_guard, pattern));
    if build_guard(policy.read(to_relative(pattern)))
        .is_some_and(|grant_guard| is_readable(&grant_guard, path))
    {
        assert!(!is_readable(&deny_guard, path));
        // `?` and `[` match one character, and case folding can change the character count.
        assert!(
            pattern.contains(['?', '[']) || !is_readable(&deny_guard, &path.to_ascii_uppercase())
        );
    }
});
