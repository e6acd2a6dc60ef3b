//! The varlink server. Each client has a task of its own, so one that stops reading holds up no other.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bypassd_dbus::varlink::{Call, DESCRIPTION, INTERFACE, Reply, frame};
use bypassd_dbus::{Error, Event, EventKind, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use socket2::Socket;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use super::model::Model;
use super::{changes, cluster, connections, explain, explain_client, is_owner, log, modes, policy, ports, traffic};
use crate::shared::sockets::accept;
use crate::shared::warnings::Warnings;

const SERVICE: &str = "org.varlink.service";
const SERVICE_DESCRIPTION: &str = include_str!("../../dbus/org.varlink.service.varlink");
const MONITOR: &str = "io.bypassd.Bypass.Monitor";
const MAX_CALL: u64 = 64 << 10;
/// More clients wait in the socket's queue.
const MAX_CLIENTS: usize = 256;

pub(crate) async fn serve(model: Arc<Model>, warnings: Warnings, listener: AsyncFd<Socket>) {
    let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let (model, connection) = (Arc::clone(&model), accept(&warnings, &listener).await);
        tokio::spawn(async move { drop((serve_client(&model, connection).await, permit)) });
    }
}

async fn serve_client(model: &Model, connection: OwnedFd) -> io::Result<()> {
    let mut stream = BufReader::new(UnixStream::from_std(connection.into())?);
    let admitted = is_owner(stream.get_ref().peer_cred()?.uid());
    loop {
        let mut bytes = Vec::new();
        (&mut stream).take(MAX_CALL).read_until(0, &mut bytes).await?;
        let Some(json) = bytes.strip_suffix(&[0]) else { return Ok(()) };
        let call: Call = serde_json::from_slice(json)?;
        if !admitted {
            return stream.write_all(&frame(&standard_error("PermissionDenied", json!({})))?).await;
        }
        if call.method == MONITOR && call.more && !call.oneway && arguments(&call, []).is_ok() {
            return monitor(model, stream.get_mut()).await;
        }
        let reply = answer(model, &call).await.unwrap_or_else(|error| error);
        if !call.oneway {
            stream.write_all(&frame(&reply)?).await?;
        }
    }
}

/// Streams the changes of the status. A slow client skips states, and never makes a queue grow.
async fn monitor(model: &Model, stream: &mut UnixStream) -> io::Result<()> {
    model.publish();
    let (mut statuses, mut sent) = (model.subscribe(), Arc::new(Status::default()));
    let mut ready = Some(Event { kind: EventKind::Ready, ..Event::default() });
    loop {
        let status = Arc::clone(&statuses.borrow_and_update());
        for event in changes::between(&sent, &status).into_iter().chain(ready.take()) {
            stream.write_all(&frame(&Reply { continues: true, ..success(event) })?).await?;
        }
        sent = status;
        tokio::select! {
            _ = statuses.changed() => {}
            // The client has hung up, or makes another call, which could never be answered.
            _ = stream.read_u8() => return Ok(()),
        }
    }
}

fn success(parameters: impl Serialize) -> Reply {
    Reply { parameters: json!(parameters), ..Reply::default() }
}

/// An error that varlink itself defines.
fn standard_error(name: &str, parameters: Value) -> Reply {
    Reply { error: Some(format!("{SERVICE}.{name}")), ..success(parameters) }
}

fn invalid(parameter: &str) -> Reply {
    standard_error("InvalidParameter", json!({"parameter": parameter}))
}

fn reply_with(result: Result<impl Serialize, Error>) -> Reply {
    let (name, message) = match result {
        Ok(parameters) => return success(parameters),
        Err(Error::NoSuchNetwork(message)) => ("NoSuchNetwork", message),
        Err(Error::NoSuchContainer(message)) => ("NoSuchContainer", message),
        Err(Error::InvalidArgument(message)) => ("InvalidArgument", message),
        Err(Error::Failed(message)) => ("Failed", message),
        Err(other) => ("Failed", other.to_string()),
    };
    Reply { error: Some(format!("{INTERFACE}.{name}")), ..success(json!({"message": message})) }
}

/// The parameters of these names, all strings. The call may have no others.
fn optional_arguments<'a, const N: usize>(call: &'a Call, names: [&str; N]) -> Result<[Option<&'a str>; N], Reply> {
    if !call.parameters.is_object() && !call.parameters.is_null() {
        return Err(invalid("parameters"));
    }
    let fits = |name: &str, value: &Value| names.contains(&name) && (value.is_string() || value.is_null());
    match call.parameters.as_object().into_iter().flatten().find(|(name, value)| !fits(name, value)) {
        Some((name, _)) => Err(invalid(name)),
        None => Ok(names.map(|name| call.parameters[name].as_str())),
    }
}

fn arguments<'a, const N: usize>(call: &'a Call, names: [&str; N]) -> Result<[&'a str; N], Reply> {
    let values = optional_arguments(call, names)?;
    match values.iter().position(Option::is_none) {
        Some(missing) => Err(invalid(names[missing])),
        None => Ok(values.map(Option::unwrap_or_default)),
    }
}

/// The call without the parameter of this name, which is no string, and that parameter.
fn take_parameter<T: DeserializeOwned>(call: &Call, name: &str) -> Result<(Call, T), Reply> {
    let mut rest = call.clone();
    let value = rest.parameters.as_object_mut().and_then(|all| all.remove(name)).unwrap_or_default();
    Ok((rest, serde_json::from_value(value).map_err(|_| invalid(name))?))
}

/// The container, and the parameter of this name, which is a list of strings.
fn container_and_list(call: &Call, name: &str) -> Result<(String, Vec<String>), Reply> {
    let (rest, list) = take_parameter(call, name)?;
    Ok((arguments(&rest, ["container"])?[0].to_owned(), list))
}

async fn answer(model: &Model, call: &Call) -> Result<Reply, Reply> {
    let no_interface = |name: &str| standard_error("InterfaceNotFound", json!({"interface": name}));
    Ok(match call.method.rsplit_once('.').unwrap_or((INTERFACE, "")) {
        (INTERFACE, "GetStatus") => {
            arguments(call, [])?;
            model.check_sockmap_helper().await;
            success(model.status())
        }
        (INTERFACE, "ListNodes") => {
            reply_with(cluster::list_nodes(model, optional_arguments(call, ["network"])?[0]).await)
        }
        (INTERFACE, "RemoveNode") => {
            let [network, node] = optional_arguments(call, ["network", "node"])?;
            let removed = cluster::remove_node(model, network, node.ok_or_else(|| invalid("node"))?).await;
            reply_with(removed.map(|node| json!({"node": node})))
        }
        (INTERFACE, "ReplaceKey") => {
            let [network] = arguments(call, ["network"])?;
            reply_with(cluster::replace_key(model, network).map(|()| json!({})))
        }
        (INTERFACE, "CheckSecret") => {
            let readable = cluster::is_secret_readable(model, arguments(call, ["network"])?[0]).await;
            reply_with(readable.map(|readable| json!({"readable": readable})))
        }
        (INTERFACE, "GetPolicy") => {
            let (rest, limit) = take_parameter::<Option<u32>>(call, "limit")?;
            reply_with(policy::get(model, arguments(&rest, ["network"])?[0], limit.unwrap_or(0)))
        }
        (INTERFACE, "AddRules") => {
            let (rest, rules) = take_parameter(call, "rules")?;
            let (rest, seconds) = take_parameter::<Option<u64>>(&rest, "seconds")?;
            let [network, list] = arguments(&rest, ["network", "list"])?;
            reply_with(policy::add(model, network, list, rules, seconds.unwrap_or(0)).await)
        }
        (INTERFACE, "RemoveRules") => {
            let (rest, rules) = take_parameter(call, "rules")?;
            let [network, list] = optional_arguments(&rest, ["network", "list"])?;
            reply_with(
                policy::remove(model, network.ok_or_else(|| invalid("network"))?, list.unwrap_or_default(), rules)
                    .await,
            )
        }
        (INTERFACE, "SetPolicyMode") => {
            let [network, mode] = arguments(call, ["network", "mode"])?;
            reply_with(policy::set_mode(model, network, mode).await)
        }
        (INTERFACE, "GetAuthority") => {
            let [network] = arguments(call, ["network"])?;
            reply_with(super::authority::get(model, network))
        }
        (INTERFACE, "ReadLog") => {
            let (rest, limit) = take_parameter::<Option<u32>>(call, "limit")?;
            let [container, since] = optional_arguments(&rest, ["container", "since"])?.map(Option::unwrap_or_default);
            reply_with(log::read(container, since, limit.unwrap_or(0)).await.map(|records| json!({"records": records})))
        }
        (INTERFACE, "ExplainClient") => {
            let [container, client, port] = optional_arguments(call, ["container", "client", "port"])?;
            let (container, client) =
                (container.ok_or_else(|| invalid("container"))?, client.ok_or_else(|| invalid("client"))?);
            reply_with(explain_client::explain(model, container, client, port.unwrap_or_default()).await)
        }
        (INTERFACE, "ListEndpoints") => {
            let [network, filter] = optional_arguments(call, ["network", "filter"])?;
            reply_with(cluster::list_endpoints(model, network, filter.unwrap_or_default()).await)
        }
        (INTERFACE, "ListConnections") => {
            reply_with(connections::list(model, optional_arguments(call, ["container"])?[0]).await)
        }
        (INTERFACE, "GetTraffic") => {
            arguments(call, [])?;
            reply_with(traffic::measure(model).await)
        }
        (INTERFACE, "Explain") => {
            let [container, destination] = arguments(call, ["container", "destination"])?;
            reply_with(explain::explain(model, container, destination).await)
        }
        (INTERFACE, "SetNetworkMode") => {
            let [network, mode] = arguments(call, ["network", "mode"])?;
            reply_with(modes::set_network_mode(model, network, mode))
        }
        (INTERFACE, "SetContainerMode") => {
            let [container, mode] = arguments(call, ["container", "mode"])?;
            reply_with(modes::set_container_mode(model, container, mode))
        }
        (INTERFACE, "Publish") => {
            let (container, mappings) = container_and_list(call, "mappings")?;
            reply_with(ports::publish(model, &container, mappings).await)
        }
        (INTERFACE, "Unpublish") => {
            let (container, host_ports) = container_and_list(call, "host_ports")?;
            reply_with(ports::unpublish(model, &container, host_ports).await)
        }
        (INTERFACE, "Monitor") => arguments(call, []).map(|[]| standard_error("ExpectedMore", json!({})))?,
        (SERVICE, "GetInfo") => success(json!({
            "vendor": "bypassd",
            "product": "bypassd",
            "version": env!("CARGO_PKG_VERSION"),
            "url": "man:bypassctl(1)",
            "interfaces": [INTERFACE, SERVICE],
        })),
        (SERVICE, "GetInterfaceDescription") => match arguments(call, ["interface"])? {
            [INTERFACE] => success(json!({"description": DESCRIPTION})),
            [SERVICE] => success(json!({"description": SERVICE_DESCRIPTION})),
            [other] => no_interface(other),
        },
        (INTERFACE | SERVICE, _) => standard_error("MethodNotFound", json!({"method": call.method})),
        (other, _) => no_interface(other),
    })
}
