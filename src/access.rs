//! The kinds of access that a policy grants.

use serde::{Deserialize, Serialize};

use crate::named::named;

/// The kind of access that a grant allows, or that the guard checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// Read and list; also execute, unless the policy has an `exec` list.
    Read,
    /// Everything that `Read` allows, and create, modify, rename and delete.
    Write,
    /// Read and execute.
    Exec,
    /// Connect to a unix socket.
    Connect,
    /// Use a device node.
    Device,
}

named!(Access, "access", {
    Read => "read", Write => "write", Exec => "exec", Connect => "connect", Device => "device",
});

bitflags::bitflags! {
    /// A set of rights, in which no right implies another.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub(crate) struct Rights: u8 {
        const READ = 1;
        const WRITE = 1 << 1;
        const EXEC = 1 << 2;
        const CONNECT = 1 << 3;
        const DEVICE = 1 << 4;
    }
}

impl Access {
    /// The right that a check of this access requires.
    pub(crate) fn required_right(self) -> Rights {
        match self {
            Access::Read => Rights::READ,
            Access::Write => Rights::WRITE,
            Access::Exec => Rights::EXEC,
            Access::Connect => Rights::CONNECT,
            Access::Device => Rights::DEVICE,
        }
    }

    /// Every right that a grant of this access gives.
    pub(crate) fn granted_rights(self, has_exec_list: bool) -> Rights {
        match self {
            Access::Connect | Access::Device => self.required_right(),
            _ if has_exec_list => self.required_right() | Rights::READ,
            _ => self.required_right() | Rights::READ | Rights::EXEC,
        }
    }
}
