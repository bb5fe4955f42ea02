//! The flags of a trapped `open`. A flag that the kernel would act on is never dropped.

use rustix::fs::{ABS, CWD, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::{Errno, Result};

/// The flags up to `O_TMPFILE`, which every supported kernel has.
const ORIGINAL_FLAGS: u32 = 0o3777_7703;
/// An empty path reopens the object of the directory descriptor.
const O_EMPTYPATH: u32 = 1 << 26;
/// The internal flag `FMODE_NONOTIFY` has one of these bits, depending on the kernel's version.
const NONOTIFY_BITS: u32 = 1 << 25 | 1 << 26;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct OpenFlags {
    /// The flags to pass to the kernel.
    pub flags: OFlags,
    pub allows_empty_path: bool,
}

impl OpenFlags {
    /// Fails with `EINVAL` if `raw` has a flag that the kernel implements and the broker does not.
    /// Like `open(2)`, it ignores bits that the kernel does not implement.
    pub(super) fn parse(raw: u32) -> Result<OpenFlags> {
        OpenFlags::parse_with(raw, kernel_accepts_flags)
    }

    fn parse_with(raw: u32, kernel_accepts: impl Fn(u32) -> bool) -> Result<OpenFlags> {
        let original = raw & ORIGINAL_FLAGS;
        // A flag may be valid only in combination with others.
        let is_implemented = |&bit: &u32| kernel_accepts(bit) || kernel_accepts(bit | original);
        let newer = (0..u32::BITS).map(|index| raw & !ORIGINAL_FLAGS & (1 << index));
        match newer.filter(|&bit| bit != 0).filter(is_implemented).sum() {
            newer @ (0 | O_EMPTYPATH) => Ok(OpenFlags {
                // `F_GETFL` reports `O_EMPTYPATH`, so the broker passes it on.
                flags: OFlags::from_bits_retain(original | newer),
                allows_empty_path: newer == O_EMPTYPATH,
            }),
            _ => Err(Errno::INVAL),
        }
    }
}

/// `openat2` rejects unknown flags before it resolves the path, which here can never be opened.
fn kernel_accepts_flags(flags: u32) -> bool {
    // Kernels that predate `O_EMPTYPATH` clear `FMODE_NONOTIFY` before that validation. Only one
    // that implements `O_EMPTYPATH` goes on to look at the invalid descriptor.
    if flags & NONOTIFY_BITS != 0 {
        let result = openat(ABS, "", OFlags::from_bits_retain(O_EMPTYPATH), Mode::empty());
        let has_empty_path = result.err() == Some(Errno::BADF);
        if !has_empty_path || flags & O_EMPTYPATH != 0 {
            return has_empty_path;
        }
    }
    let flags = OFlags::from_bits_retain(flags);
    openat2(CWD, "/dev/null/x", flags, Mode::empty(), ResolveFlags::empty()).err()
        != Some(Errno::INVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUTURE_FLAG: u32 = 1 << 28;

    #[test]
    fn a_newer_flag_is_dropped_only_if_the_kernel_ignores_it() {
        let write_only = OFlags::WRONLY.bits();
        for flag in [FUTURE_FLAG, O_EMPTYPATH] {
            let expected = OpenFlags { flags: OFlags::WRONLY, allows_empty_path: false };
            assert_eq!(OpenFlags::parse_with(write_only | flag, |_| false), Ok(expected));
        }
        assert!(OpenFlags::parse_with(O_EMPTYPATH, |_| true).unwrap().allows_empty_path);
        assert_eq!(OpenFlags::parse_with(FUTURE_FLAG, |_| true), Err(Errno::INVAL));
        let needs_write = |flags| flags & write_only != 0;
        assert_eq!(OpenFlags::parse_with(write_only | FUTURE_FLAG, needs_write), Err(Errno::INVAL));
    }

    #[test]
    fn the_kernel_probe_distinguishes_valid_flags_from_unknown_ones() {
        assert!(kernel_accepts_flags(OFlags::NOATIME.bits()));
        assert!(!kernel_accepts_flags(1 << 31));
    }
}
