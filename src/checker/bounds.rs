//! The command's Landlock rules, restated for a broker whose own ruleset is wider.
//!
//! The broker needs a rule on the parent directory of each deferred output. This check denies
//! access to the parent's other entries.

use std::path::Path;

use rustix::io::{Errno, Result};

use super::Operation;
use super::region::Region;
use crate::access::Rights;
use crate::path::{Identity, Stat, path_bytes};

#[derive(Debug)]
pub(crate) struct Bounds {
    pub granted: Region,
    /// The jail's own directories, such as its `/tmp`.
    pub jail_local: Region,
    /// The files behind the command's inherited descriptors, which `/dev/stdout` reopens, and the
    /// jail's own directories above a grant.
    pub inodes: Vec<(Identity, Rights)>,
}

impl Bounds {
    /// Checks a modification. As in Landlock, creating or removing a directory entry needs write
    /// access to the directory.
    pub(crate) fn check_change(
        &self,
        operation: Operation,
        real_path: &Path,
        stat: Option<&Stat>,
    ) -> Result<()> {
        match stat.filter(|_| operation != Operation::ModifyEntry) {
            Some(stat) => self.check(Rights::WRITE, real_path, Some(stat)),
            None => self.check(Rights::WRITE, real_path.parent().unwrap_or(real_path), None),
        }
    }

    pub(crate) fn check(
        &self,
        required: Rights,
        real_path: &Path,
        stat: Option<&Stat>,
    ) -> Result<()> {
        let inherited = self.inodes.iter();
        let inherited = inherited.filter(|file| stat.is_some_and(|stat| stat.id == file.0));
        let inherited_rights = inherited.map(|file| file.1).reduce(Rights::union);
        // Landlock does not govern pipes, sockets and memfds.
        let is_anonymous = |stat: &Stat| {
            !real_path.has_root()
                || (stat.nlink == 0 && path_bytes(real_path).starts_with(b"/memfd:"))
        };
        // A read or write grant on a directory does not allow opening the devices in it.
        let is_device = stat.is_some_and(Stat::is_device);
        let sufficient = if is_device { Rights::DEVICE } else { required | Rights::DEVICE };
        // An inherited file in the host's `/tmp` has a path that appears to be in the jail's
        // `/tmp`.
        let is_allowed = match inherited_rights {
            Some(rights) => rights.contains(required),
            None => self.jail_local.rights(real_path).intersects(sufficient),
        } || self.granted.rights(real_path).intersects(sufficient)
            || stat.is_some_and(is_anonymous)
            || self.granted.case_insensitive_rights(real_path).intersects(sufficient);
        if is_allowed { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::open_path_fd;

    #[test]
    fn a_device_needs_a_device_grant() {
        let path = Path::new("/dev/zero");
        let (_, stat) = open_path_fd(path).unwrap();
        let (granted, jail_local) = Default::default();
        let mut bounds = Bounds { granted, jail_local, inodes: Vec::new() };
        bounds.granted.add("/".as_ref(), None, Rights::READ);
        assert_eq!(bounds.check(Rights::READ, path, Some(&stat)), Err(Errno::ACCESS));
        bounds.granted.add(path, None, Rights::DEVICE);
        assert_eq!(bounds.check(Rights::READ, path, Some(&stat)), Ok(()));
    }
}
