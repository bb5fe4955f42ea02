//! File names that a filesystem may treat as equal.

use std::borrow::Cow;
use std::os::fd::AsFd;

use icu_casemap::CaseMapper;
use icu_normalizer::DecomposingNormalizer;
use icu_properties::CodePointSetData;
use icu_properties::props::DefaultIgnorableCodePoint;
use rustix::fs::{Dir, Mode, OFlags, fstatfs, ioctl_getflags, openat};
use rustix::io::Result;

/// vfat and exFAT, which ignore case and trailing dots, and may also store an 8.3 short name.
const FAT_MAGICS: [u32; 2] = [0x4d44, 0x2011_bab0];
const FS_CASEFOLD_FL: u32 = 0x4000_0000;

/// A key that is equal for two names or paths if some filesystem treats them as the same. It is
/// case-folded, decomposed, and without the code points that ext4 ignores.
///
/// The steps are in ext4's order. Decomposing first would move U+0345 past an accent before it is
/// folded to an iota, and give different keys to names that are equal in ext4.
pub(crate) fn collision_key(name: &[u8]) -> Cow<'_, [u8]> {
    if name.is_ascii() {
        let has_uppercase = name.iter().any(u8::is_ascii_uppercase);
        return if has_uppercase { name.to_ascii_lowercase().into() } else { name.into() };
    }
    let nfd = DecomposingNormalizer::new_nfd();
    let ignorable = CodePointSetData::new::<DefaultIgnorableCodePoint>();
    let mut key = Vec::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        let significant: String =
            chunk.valid().chars().filter(|&character| !ignorable.contains(character)).collect();
        key.extend(nfd.normalize(&CaseMapper::new().fold_string(&significant)).bytes());
        key.extend(chunk.invalid());
    }
    key.into()
}

/// Whether vfat could store `name` under a spelling with another collision key.
pub(crate) fn may_be_short_name(name: &[u8]) -> bool {
    name.contains(&b'~') || name.ends_with(b".")
}

pub(super) fn is_fat(dir: impl AsFd) -> Result<bool> {
    Ok(FAT_MAGICS.contains(&(fstatfs(dir)?.f_type as u32)))
}

fn open_directory(dir: impl AsFd) -> Result<std::os::fd::OwnedFd> {
    openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Whether lookups in `dir` are case-insensitive.
pub(crate) fn is_case_insensitive(dir: impl AsFd) -> bool {
    is_fat(&dir) == Ok(true)
        || open_directory(dir)
            .and_then(ioctl_getflags)
            .is_ok_and(|flags| flags.bits() & FS_CASEFOLD_FL != 0)
}

/// The long name under which `dir` stores `name`, whose inode is `ino` if it exists.
pub(super) fn find_stored_name(
    dir: impl AsFd,
    name: &[u8],
    ino: Option<u64>,
) -> Result<Cow<'_, [u8]>> {
    if !may_be_short_name(name) || !is_fat(&dir)? {
        return Ok(name.into());
    }
    if ino.is_some() {
        for entry in Dir::new(open_directory(dir)?)? {
            let entry = entry?;
            let stored = entry.file_name().to_bytes();
            if Some(entry.ino()) == ino && !matches!(stored, b"." | b"..") {
                return Ok(stored.to_vec().into());
            }
        }
    }
    let end = name.iter().rposition(|&b| b != b'.').map_or(name.len(), |last_index| last_index + 1);
    Ok(name[..end].into())
}

/// Whether Windows treats `name` as a device, as it does `NUL`, `nul.txt` and `COM1 .log`.
pub(crate) fn is_dos_device(name: &[u8]) -> bool {
    let name = name.rsplit(|&byte| byte == b'\\').next().unwrap_or_default();
    let stem = name.split(|b| b".:".contains(b)).next().unwrap_or_default();
    let stem = stem.trim_ascii_end().to_ascii_uppercase();
    match stem.strip_prefix(b"COM").or_else(|| stem.strip_prefix(b"LPT")) {
        Some([b'1'..=b'9'] | [0xc2, 0xb9 | 0xb2 | 0xb3]) => true,
        _ => matches!(&stem[..], b"CON" | b"PRN" | b"AUX" | b"NUL" | b"CONIN$" | b"CONOUT$"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_that_a_filesystem_could_merge_share_a_key() {
        let have_same_key =
            |a: &str, b: &str| collision_key(a.as_bytes()) == collision_key(b.as_bytes());
        assert!(have_same_key(".ENV", ".env"));
        assert!(have_same_key("caf\u{e9}", "CAFE\u{301}"));
        assert!(have_same_key("straße", "STRASSE"));
        assert!(have_same_key(".e\u{200c}nv", ".env"));
        assert!(
            have_same_key("α\u{345}\u{301}", "αί") && have_same_key("\u{1fb4}", "α\u{301}\u{345}")
        );
        assert!(!have_same_key("cafe", "café"));
        assert_ne!(collision_key(b"a\xff"), collision_key(b"a\xfe"));
    }

    #[test]
    fn dos_devices_are_known_with_any_extension() {
        for name in ["NUL", "nul.txt", "COM1.log", "aux .c", "lpt²", r"C:\x\NUL", r"\\.\CON"] {
            assert!(is_dos_device(name.as_bytes()), "{name}");
        }
        for name in ["null", "COM10", "a.nul", "com"] {
            assert!(!is_dos_device(name.as_bytes()), "{name}");
        }
    }
}
