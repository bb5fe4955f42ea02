//! The stub resolver. It checks a name before anything else, and answers an allowed one with its
//! synthetic address. No query is forwarded: the host's resolver sees only the allowed name.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketAddrAny, recvfrom, send, sendto};

use super::dns::{Answer, Query};
use super::recorder::Refusal;
use super::system::LookupError;
use super::{RelayState, lock, spawn_thread};
use crate::policy::network::{Host, HostName, RefusalReason};

/// Maximum number of names that are being resolved. Each occupies a thread.
const MAX_CONCURRENT_LOOKUPS: usize = 256;
/// Maximum number of queries that wait for a lookup. A client retransmits a query that is dropped.
const MAX_PENDING_QUERIES: usize = 4096;
const MAX_QUERY_BYTES: usize = 1232;

struct PendingQuery {
    query: Query,
    socket: Arc<OwnedFd>,
    /// `None` on a connected socket.
    client: Option<SocketAddrAny>,
}

impl PendingQuery {
    fn send_answer(&self, answer: Answer) {
        let Some(response) = self.query.build_response(answer) else { return };
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        // This fails only if the client has closed its socket, or is not reading.
        let _ = match &self.client {
            Some(client) => sendto(&self.socket, &response, flags, client),
            None => send(&self.socket, &response, flags),
        };
    }
}

/// The queries that wait for the host's resolver, by name.
#[derive(Default)]
pub(super) struct PendingLookups(Mutex<HashMap<HostName, Vec<PendingQuery>>>);

/// Handles one query on `socket`. Returns `false` if the socket is connected and its peer has
/// closed.
pub(super) fn serve_query(state: &Arc<RelayState>, socket: &Arc<OwnedFd>) -> bool {
    let mut message = [0; MAX_QUERY_BYTES];
    let (length, client) = match recvfrom(socket, &mut message, RecvFlags::DONTWAIT) {
        Ok((0, _, None)) | Err(Errno::CONNRESET) => return false,
        Ok((length, _, client)) => (length, client),
        Err(_) => return true,
    };
    let Some(query) = Query::parse(&message[..length]) else { return true };
    let pending = PendingQuery { query, socket: socket.clone(), client };
    match pending.query.host_name() {
        Some(name) => match answer_immediately(state, &name, &pending.query) {
            Some(answer) => pending.send_answer(answer),
            None => start_lookup(state, name, pending),
        },
        None => pending.send_answer(Answer::NameNotFound),
    }
    true
}

/// Returns `None` if the answer depends on whether `name` exists.
fn answer_immediately(state: &RelayState, name: &HostName, query: &Query) -> Option<Answer> {
    let answer_with = |get_answer: &dyn Fn() -> Answer| {
        Some(if query.is_for_ipv4_address() { get_answer() } else { Answer::NoRecords })
    };
    if name.is_localhost() {
        return answer_with(&|| Answer::Address(Ipv4Addr::LOCALHOST));
    }
    if let Err(reason) = state.rules.check_lookup(name) {
        let base_name = strip_search_domain(name, &state.resolver_config.search_domains);
        // A client appends its search domains to an allowed name before it tries the name itself,
        // so this is recorded as a refusal only if a `deny-host` matches it.
        let is_expansion =
            base_name.as_ref().is_some_and(|name| state.rules.check_lookup(name).is_ok());
        if !is_expansion || matches!(reason, RefusalReason::Denied(_)) {
            state.recorder.record_refusal(Refusal::new(Host::Name(name.clone()), None, reason));
        }
        if is_expansion
            || !state.answers_refused_names
            || base_name.is_some_and(|name| name.as_str().contains('.'))
        {
            return Some(Answer::NameNotFound);
        }
    } else if query.is_for_ipv4_address()
        && state.names.get_cached(name).is_none()
        && !state.may_use_proxy(name)
    {
        return None;
    }
    answer_with(&|| assign_address(state, name))
}

fn assign_address(state: &RelayState, name: &HostName) -> Answer {
    if state.rules.check_lookup(name).is_ok() {
        state.recorder.record_allowed(&Host::Name(name.clone()), None);
    }
    state.names.assign_address(name).map_or(Answer::Failure, Answer::Address)
}

fn strip_search_domain(name: &HostName, search_domains: &[HostName]) -> Option<HostName> {
    search_domains.iter().find_map(|domain| {
        HostName::parse(name.as_str().strip_suffix(domain.as_str())?.strip_suffix('.')?).ok()
    })
}

/// Resolving before the answer lets a name that does not exist fail as it does outside the jail.
fn start_lookup(state: &Arc<RelayState>, name: HostName, pending: PendingQuery) {
    let mut lookups = lock(&state.pending_lookups.0);
    if lookups.values().map(Vec::len).sum::<usize>() >= MAX_PENDING_QUERIES {
        return;
    }
    if let Some(queries) = lookups.get_mut(&name) {
        queries.push(pending);
    } else if lookups.len() < MAX_CONCURRENT_LOOKUPS {
        let (thread_state, thread_name) = (state.clone(), name.clone());
        match spawn_thread(move || complete_lookup(&thread_state, &thread_name)) {
            Ok(_) => drop(lookups.insert(name, vec![pending])),
            Err(_) => pending.send_answer(Answer::Failure),
        }
    }
}

fn complete_lookup(state: &RelayState, name: &HostName) {
    let answer = match state.resolve_name(name) {
        Ok(_) => assign_address(state, name),
        Err(LookupError::NotFound) => Answer::NameNotFound,
        Err(LookupError::Failed(_)) => Answer::Failure,
    };
    let queries = lock(&state.pending_lookups.0).remove(name);
    queries.iter().flatten().for_each(|pending| pending.send_answer(answer));
}
