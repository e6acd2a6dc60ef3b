//! The certificate of a network's authority for inspection.

use bypassd_dbus::{Authority, Error};
use bypassd_intercept::secrets::Secrets;

use super::model::Model;

pub(crate) fn get(model: &Model, name: &str) -> Result<Authority, Error> {
    let network = model.network(name)?;
    if !network.options.contains_key("inspect") {
        let why = format!("network {} inspects nothing; create one with -o inspect=RULES", network.name);
        return Err(Error::InvalidArgument(why));
    }
    let secrets = Secrets::load(&network.id).map_err(|error| Error::Failed(error.to_string()))?;
    Ok(Authority { certificate: secrets.certificate })
}
