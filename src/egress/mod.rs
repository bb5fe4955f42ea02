//! The relay: the engine's side of a filtered network, and the only path out of such a jail.
//!
//! The stub resolver gives each allowed name a synthetic address. A connection to that address
//! reaches the relay, through a listener in the jail's network namespace or through the broker. The
//! relay checks it, connects from the engine's namespace, records it and forwards its data.

mod buffer;
mod dial;
mod dns;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod lifecycle;
mod names;
mod namespace;
mod netlink;
mod outbound;
mod preface;
mod proxy;
mod publish;
mod recorder;
mod resolver;
mod server;
mod system;
mod transfer;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::{fmt, io};

use nix::sys::signal::{SigSet, SigmaskHow};

use self::lifecycle::Lifecycle;
pub(crate) use self::names::SYNTHETIC_NETWORK;
use self::names::{NameTable, ResolvedAddresses};
use self::namespace::NamespaceConfig;
use self::proxy::UpstreamProxy;
use self::recorder::Recorder;
pub(crate) use self::recorder::{Refusal, RefusalCause, RelayReport};
use self::resolver::PendingLookups;
use self::server::Source;
use self::system::{LookupError, ResolverConfig};
use crate::error::{Context, PolicyError, Result};
use crate::fork::CloseOnFork;
use crate::journal::{Event, RunRecorder};
use crate::plan::network::{Isolation, RelayPlan};
use crate::policy::network::{
    Host, HostName, HostRule, LOCALHOST_ADDRESSES, NetworkRules, RefusalReason,
};
use crate::protocol::Channel;
use crate::protocol::network::{JailLoopback, NetworkJob};

/// `getaddrinfo(3)` and the journal's sink run on the relay's threads.
const STACK_SIZE: usize = 512 << 10;

/// The state that the relay's threads share.
struct RelayState {
    rules: Arc<NetworkRules>,
    answers_refused_names: bool,
    loopback: JailLoopback,
    proxy: Option<UpstreamProxy>,
    resolver_config: ResolverConfig,
    names: NameTable,
    pending_lookups: PendingLookups,
    /// Requests sockets of the jail's namespace from the stage, if a port is published.
    socket_channel: Mutex<Option<Channel>>,
    recorder: Recorder,
    lifecycle: Arc<Lifecycle>,
}

impl RelayState {
    /// Returns the real addresses of `name`, which the rules must allow. This may block.
    fn resolve_name(&self, name: &HostName) -> Result<ResolvedAddresses, LookupError> {
        self.names.resolve(&self.resolver_config, &self.rules, name)
    }

    /// Whether the proxy resolves `name` on some allowed port. The host itself may be unable to
    /// resolve it.
    fn may_use_proxy(&self, name: &HostName) -> bool {
        let host = Host::Name(name.clone());
        self.proxy.as_ref().is_some_and(|proxy| {
            self.rules.list_host_ports(&host).any(|port| proxy.applies_to(&host, port))
        })
    }
}

/// A relay whose published ports are bound, and whose jail is not yet ready.
pub(crate) struct PreparedRelay {
    /// The network part of the stage's job.
    pub job: NetworkJob,
    /// The stage's end of the relay channel.
    pub stage_fd: OwnedFd,
    channel: Channel,
    namespace: Option<NamespaceConfig>,
    sources: Vec<Source>,
    state: Arc<RelayState>,
}

impl PreparedRelay {
    pub(crate) fn new(
        plan: &RelayPlan,
        rules: Arc<NetworkRules>,
        run: RunRecorder,
    ) -> Result<PreparedRelay> {
        let proxy = if rules.list_ports().is_empty() { None } else { read_proxy()? };
        let published = publish::bind_published_ports(&rules.published)?;
        let resolver_config = ResolverConfig::read(&rules);
        let namespace = (plan.isolation == Isolation::Namespace)
            .then(|| NamespaceConfig::new(plan, &resolver_config));
        let loopback = match &namespace {
            Some(_) => JailLoopback::Namespace,
            None if plan.has_loopback => JailLoopback::generate_aliases()?,
            None => JailLoopback::None,
        };
        let job = NetworkJob {
            sockets: namespace.as_ref().map(NamespaceConfig::list_socket_kinds).unwrap_or_default(),
            serves_socket_requests: namespace.is_some() && !published.is_empty(),
            loopback,
        };
        let (channel, stage_fd) = Channel::pair().context("create the relay's channel")?;
        let state = Arc::new(RelayState {
            rules,
            answers_refused_names: plan.answers_refused_names,
            loopback,
            proxy,
            resolver_config,
            names: NameTable::default(),
            pending_lookups: PendingLookups::default(),
            socket_channel: Mutex::default(),
            recorder: Recorder::new(run),
            lifecycle: Arc::new(Lifecycle::new().context("create the relay's eventfd")?),
        });
        let sources = published
            .into_iter()
            .map(|(listener, port)| Source::PublishedListener(CloseOnFork::new(listener), port));
        Ok(PreparedRelay { job, stage_fd, channel, namespace, sources: sources.collect(), state })
    }

    /// Configures the jail's network and starts serving. The stage must be ready, and the command
    /// must not have started.
    pub(crate) fn start(self) -> Result<Relay> {
        let PreparedRelay { stage_fd, channel, namespace, mut sources, state, .. } = self;
        drop(stage_fd);
        if let Some(namespace) = namespace {
            let sockets = namespace.apply(&channel)?;
            sources.extend(sockets.listeners.into_iter().map(Source::JailListener));
            sources.extend(
                sockets.resolvers.into_iter().map(|socket| Source::Resolver(socket.into())),
            );
        }
        sources.push(Source::Stage(channel));

        // The relay's threads inherit this mask. They must not receive the engine's signals, and
        // `splice(2)` raises SIGPIPE.
        let signal_mask =
            SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).context("block signals")?;
        let server_state = state.clone();
        let server = spawn_thread(move || server::run_server(&server_state, sources));
        let _ = signal_mask.thread_set_mask();
        Ok(Relay { state, server: Some(server.context("start the relay's thread")?) })
    }
}

/// A running relay. Dropping it resets its connections.
pub(crate) struct Relay {
    state: Arc<RelayState>,
    server: Option<JoinHandle<()>>,
}

impl Relay {
    /// Resets every connection, including those whose data is not yet delivered.
    pub(crate) fn abort(&self) {
        self.state.lifecycle.abort();
    }

    /// Call this once the jail has ended. It delivers what the jail has sent, closes the published
    /// ports, and records each `net.close`. It returns the events that the journal did not accept.
    pub(crate) fn stop(&mut self) -> Vec<Event> {
        let Some(server) = self.server.take() else { return Vec::new() };
        self.state.lifecycle.jail_ended.set();
        let _ = server.join();
        self.state.lifecycle.wait_for_connections();
        self.state.recorder.close()
    }

    pub(crate) fn create_report(&self) -> RelayReport {
        self.state.recorder.create_report()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.abort();
        self.stop();
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}

/// Returns the result of the relay's check of `host` and `port`, without connecting. Like the
/// relay, it resolves an allowed name. A name that does not resolve is judged by the rules alone.
pub(crate) fn check_connection<'a>(
    rules: &'a NetworkRules,
    host: &Host,
    port: u16,
) -> Result<Result<&'a HostRule, RefusalReason>> {
    if matches!(host, Host::Name(name) if name.is_localhost()) {
        let [ipv4, ipv6] =
            LOCALHOST_ADDRESSES.map(|address| rules.check_host(&Host::Address(address), port));
        return Ok(ipv4.or_else(|reason| ipv6.or(Err(reason))));
    }
    let verdict = rules.check_host(host, port);
    if let (Ok(rule), Host::Name(name)) = (&verdict, host)
        && !read_proxy()?.is_some_and(|proxy| proxy.applies_to(host, port))
        && let Ok(resolved) = ResolverConfig::read(rules).resolve_allowed_name(rules, name)
    {
        return Ok(outbound::check_addresses(rules, &resolved, port).map(|_| *rule));
    }
    Ok(verdict)
}

fn read_proxy() -> Result<Option<UpstreamProxy>> {
    let proxy = UpstreamProxy::from_environment();
    Ok(proxy.map_err(|error| PolicyError::new(format!("cannot use HTTPS_PROXY: {error}")))?)
}

fn spawn_thread(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("pinfold-relay".into()).stack_size(STACK_SIZE).spawn(work)
}

/// Only a journal's sink can panic under a lock, and the data is consistent at that point.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
