//! The requests about a network's proxy and inspection.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use bypassd_core::policy::Reason;
use bypassd_core::proxy::Credentials;
use bypassd_core::record::Network;
use bypassd_intercept::secrets::Secrets;
use bypassd_intercept::trust;
use bypassd_ipc::protocol::Answer;
use bypassd_ipc::protocol::intercept::{Job, News, Order, Way};

use crate::registry::SharedRegistry;
use crate::shared::interceptor;

/// For a network that is being created.
pub(super) fn prepare(registry: &SharedRegistry, network: Network, credentials: Option<Credentials>) -> io::Result<()> {
    let trusted = network.options.inspect_trust.as_ref().map(|path| trust::read(path.as_ref())).transpose();
    trusted.map_err(|why| io::Error::other(format!("inspect_trust: {why}")))?;
    Secrets::create(&network.id, credentials)?;
    if network.options.inspect_through.is_some() {
        // It looks for a monitor that runs already.
        let paths = registry.lock().paths().clone();
        tokio::spawn(async move { interceptor::start(&paths, &network).await });
    }
    Ok(())
}

pub(super) async fn attach_monitor(registry: &SharedRegistry, network: &Network, namespace: OwnedFd) -> io::Result<()> {
    let paths = registry.lock().paths().clone();
    let channel = interceptor::send(&paths, network, &Order::Monitor, &[namespace.as_fd()]).await?;
    interceptor::answer::<Result<(), String>>(channel).await?.map_err(io::Error::other)
}

pub(super) async fn capture(registry: &SharedRegistry, owner: String, socket: OwnedFd) -> io::Result<()> {
    let paths = registry.lock().paths().clone();
    let attachments = registry.lock().get(&owner).map(|found| found.record().attachments.clone());
    let order = Order::Capture { owner };
    for attachment in attachments.into_iter().flatten().filter(|found| found.network.options.inspect.is_some()) {
        interceptor::answer::<()>(interceptor::send(&paths, &attachment.network, &order, &[socket.as_fd()]).await?)
            .await?;
    }
    Ok(())
}

/// Logs what an interceptor tells, or decides on a ClientHello.
pub(super) fn hear(registry: &SharedRegistry, job: &Job, news: News) -> Answer {
    let (context, counted) = {
        let registry = registry.lock();
        (registry.supervisors().clone(), registry.counted().clone())
    };
    let (all, meter) = (context.enforcement().current(), context.meter());
    let Some(subject) = all.sending_from(&job.owner, job.ends[0].ip()) else { return Answer::Way(None) };
    let (account, reason) =
        (&subject.member.account, if job.way == Way::ProxyRelay { Reason::Proxy } else { Reason::Inspect });
    let (way, ruling) = match news {
        News::Hello => subject.hello(job.ends[1], job.name.as_deref()),
        News::Failed(why) => (job.way, Some(subject.refusal(reason, job.name.clone(), why))),
        News::Opened | News::Closed { .. } => {
            let end = if let News::Closed { bytes, at_usec } = news { Some((bytes, at_usec)) } else { None };
            meter.log_diverted(account, job, end);
            return Answer::Done;
        }
    };
    let is_refused = ruling.as_ref().is_some_and(|ruling| ruling.refuses());
    if let Some(ruling) = ruling.filter(|ruling| meter.admits_ruling((account, job.row), ruling)) {
        meter.log_ruling((account, job.row), ruling, &job.into(), None);
    }
    if is_refused {
        counted.notify_one();
    }
    Answer::Way((!is_refused).then_some(way))
}
