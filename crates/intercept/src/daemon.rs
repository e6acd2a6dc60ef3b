//! Telling and asking the daemon, which may be away for a while.

use std::io;
use std::time::Duration;

use bypassd_ipc::Paths;
use bypassd_ipc::protocol::intercept::{Job, News};
use bypassd_ipc::protocol::{Answer, Channel, Request};
use bypassd_sys::reactor;
use tokio::io::Interest;
use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(100);

async fn exchange(request: &Request) -> io::Result<Answer> {
    let channel = Channel::connect(&Paths::from_env().ok_or(io::ErrorKind::NotFound)?.podman_socket())?;
    channel.send(request, &[])?;
    Ok(reactor::register(channel)?.async_io(Interest::READABLE, Channel::receive).await?.0)
}

/// `None` if no daemon has answered in time.
pub(crate) async fn tell(job: Job, news: News) -> Option<Answer> {
    let request = Request::Intercepted(job.into(), news);
    let insist = async {
        loop {
            match exchange(&request).await {
                Ok(answer) => return answer,
                Err(_) => sleep(PAUSE).await,
            }
        }
    };
    timeout(PATIENCE, insist).await.ok()
}
