//! The synthetic address of each name that the jail has looked up, and its real addresses.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ipnet::Ipv4Net;

use super::lock;
use super::system::{LookupError, ResolverConfig};
use crate::policy::network::{AddressClass, HostName, NetworkRules};

/// The address of the jail's `lo`, and the range of synthetic addresses. RFC 2544 reserves it.
pub(crate) const SYNTHETIC_NETWORK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 1), 15);
const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 18, 0, 2).to_bits();
/// An address is never reused, because a command may cache it for any length of time.
const MAX_NAME_COUNT: usize = 65_536;
/// How long connections reuse the result of a lookup. `getaddrinfo(3)` does not report a TTL.
pub(super) const CACHE_DURATION: Duration = Duration::from_secs(10);

pub(super) type ResolvedAddresses = Arc<[(IpAddr, AddressClass)]>;

#[derive(Default)]
pub(super) struct NameTable(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    indexes: HashMap<HostName, usize>,
    list: Vec<Entry>,
}

struct Entry {
    name: HostName,
    /// The real addresses, and the time at which they expire.
    resolved: Option<(ResolvedAddresses, Instant)>,
}

impl Entries {
    fn find_or_insert(&mut self, name: &HostName) -> Option<usize> {
        if !self.indexes.contains_key(name) && self.list.len() < MAX_NAME_COUNT {
            self.indexes.insert(name.clone(), self.list.len());
            self.list.push(Entry { name: name.clone(), resolved: None });
        }
        self.indexes.get(name).copied()
    }
}

impl NameTable {
    /// Returns the synthetic address of `name`, or `None` if the table is full.
    pub(super) fn assign_address(&self, name: &HostName) -> Option<Ipv4Addr> {
        let index = lock(&self.0).find_or_insert(name)?;
        Some(Ipv4Addr::from_bits(FIRST_ADDRESS + index as u32))
    }

    /// Returns the name whose synthetic address is `address`.
    pub(super) fn find_name(&self, address: IpAddr) -> Option<HostName> {
        let IpAddr::V4(address) = address else { return None };
        let index = address.to_bits().checked_sub(FIRST_ADDRESS)?;
        lock(&self.0).list.get(index as usize).map(|entry| entry.name.clone())
    }

    pub(super) fn get_cached(&self, name: &HostName) -> Option<ResolvedAddresses> {
        let entries = lock(&self.0);
        let (addresses, expiry) = entries.list[*entries.indexes.get(name)?].resolved.as_ref()?;
        (Instant::now() < *expiry).then(|| addresses.clone())
    }

    /// Returns the real addresses of `name`, which `rules` must allow. This may block.
    pub(super) fn resolve(
        &self,
        config: &ResolverConfig,
        rules: &NetworkRules,
        name: &HostName,
    ) -> Result<ResolvedAddresses, LookupError> {
        if let Some(addresses) = self.get_cached(name) {
            return Ok(addresses);
        }
        let addresses: ResolvedAddresses = config.resolve_allowed_name(rules, name)?.into();
        let mut entries = lock(&self.0);
        if let Some(index) = entries.find_or_insert(name) {
            entries.list[index].resolved =
                Some((addresses.clone(), Instant::now() + CACHE_DURATION));
        }
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_refuses_new_names_and_keeps_its_addresses() {
        let table = NameTable::default();
        let name = |index| HostName::parse(&format!("n{index}.test")).unwrap();
        let addresses = Vec::from_iter(
            (0..MAX_NAME_COUNT).map(|index| table.assign_address(&name(index)).unwrap()),
        );
        assert_eq!(table.assign_address(&name(MAX_NAME_COUNT)), None);
        for index in [0, MAX_NAME_COUNT - 1] {
            assert!(SYNTHETIC_NETWORK.contains(&addresses[index]));
            assert_eq!(table.assign_address(&name(index)), Some(addresses[index]));
            assert_eq!(table.find_name(addresses[index].into()), Some(name(index)));
        }
        assert_eq!(table.find_name(SYNTHETIC_NETWORK.addr().into()), None);
    }
}
