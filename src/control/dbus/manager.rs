//! The daemon's root object on D-Bus, as `dbus/io.bypassd.Bypass1.xml` describes it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bypassd_core::policy::Reason;
use bypassd_dbus::{Connection, Endpoint, Error, Totals};
use bypassd_ipc::journald;
use zbus::interface;
use zbus::message::Header;
use zbus::zvariant::OwnedObjectPath;

use super::objects::authorize;
use super::{container_path, network_path};
use crate::control::model::Model;
use crate::control::{cluster, connections, log, traffic};

fn object_path(path: String) -> Result<OwnedObjectPath, Error> {
    Ok(path.try_into().map_err(zbus::Error::from)?)
}

pub(super) struct Manager(pub(super) Arc<Model>);

#[interface(name = "io.bypassd.Bypass1.Manager", introspection_docs = false)]
impl Manager {
    #[zbus(out_args("network"))]
    async fn get_network(
        &self,
        name: &str,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(OwnedObjectPath,), Error> {
        authorize(bus, &call).await?;
        self.0.publish();
        Ok((object_path(network_path(&self.0.status(), &self.0.network(name)?))?,))
    }

    #[zbus(out_args("container"))]
    async fn get_container(
        &self,
        name: &str,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(OwnedObjectPath,), Error> {
        authorize(bus, &call).await?;
        self.0.publish();
        Ok((object_path(container_path(&self.0.container(name)?))?,))
    }

    #[zbus(out_args("connections"))]
    async fn list_connections(
        &self,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<Connection>,), Error> {
        authorize(bus, &call).await?;
        Ok((connections::list_plain(&self.0, None).await?,))
    }

    #[zbus(out_args("addresses"))]
    async fn list_shown_addresses(
        &self,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(HashMap<u64, String>,), Error> {
        authorize(bus, &call).await?;
        let relayed = connections::list_relayed(&self.0, None).await.into_iter();
        Ok((relayed.filter_map(|listed| Some((listed.connection.id, listed.shown_as?))).collect(),))
    }

    #[zbus(out_args("endpoints", "total"))]
    async fn list_endpoints(
        &self,
        filter: &str,
        limit: u32,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<Endpoint>, u32), Error> {
        authorize(bus, &call).await?;
        let mut found = cluster::list_endpoints(&self.0, None, filter).await?.found;
        found.endpoints.truncate(if limit == 0 { usize::MAX } else { limit as usize });
        Ok((found.endpoints, found.total))
    }

    #[zbus(out_args("monotonic_usec", "containers"))]
    async fn get_traffic(
        &self,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(u64, Vec<Totals>), Error> {
        authorize(bus, &call).await?;
        traffic::measure(&self.0).await.map(|traffic| (traffic.monotonic_usec, traffic.containers))
    }

    #[zbus(out_args("uncounted"))]
    async fn list_uncounted(
        &self,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(BTreeMap<String, u64>,), Error> {
        authorize(bus, &call).await?;
        Ok((traffic::measure(&self.0).await?.uncounted,))
    }

    #[zbus(out_args("records"))]
    async fn read_log(
        &self,
        container: &str,
        since: &str,
        limit: u32,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<BTreeMap<String, String>>,), Error> {
        authorize(bus, &call).await?;
        Ok((log::read(container, since, limit).await?.iter().map(journald::fields).collect(),))
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn kernel_lack(&self) -> String {
        self.0.registry().missing_feature().unwrap_or_default().into()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn reasons(&self) -> HashMap<&str, &str> {
        Reason::ALL.iter().map(|reason| (reason.name(), reason.text())).collect()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn usual_reasons(&self) -> Vec<&str> {
        Reason::USUAL.map(Reason::name).into()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn cures(&self) -> HashMap<&str, &str> {
        bypassd_core::policy::CURES.iter().copied().collect()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn settings_problem(&self) -> String {
        self.0.registry().settings_problem().unwrap_or_default().into()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn seal_lack(&self) -> String {
        self.0.registry().supervisors().seal().problem().unwrap_or_default().into()
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }
}
