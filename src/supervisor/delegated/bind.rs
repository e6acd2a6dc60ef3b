//! Making a program's `bind` for it, with the result that the kernel would have given the program.

use std::io;

use bypassd_core::bytes::field;
use bypassd_sys::caller::Caller;
use bypassd_sys::{sockaddr, tcp};
use socket2::Domain;

use super::Delegated;
use crate::supervisor::call::errno;

/// The size of an address's family.
const FAMILY: usize = 2;

/// The path in a Unix socket's address, unless that is abstract.
fn path(address: &[u8]) -> Option<&[u8]> {
    address.get(FAMILY..)?.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())
}

/// Our child is not in the container's PID namespace, so `/proc/self` leads nowhere for it. Programs use that to get
/// round the limit on a path's length.
fn without_self(address: &[u8], path: &[u8], caller: &Caller) -> io::Result<Vec<u8>> {
    let aliases = [("/proc/self/", false, ""), ("/proc/thread-self/", true, ""), ("/dev/fd/", false, "fd/")];
    for (alias, thread, folder) in aliases {
        if let Some(rest) = path.strip_prefix(alias.as_bytes()) {
            let number = caller.own_numbers()?[usize::from(thread)];
            return Ok([&address[..FAMILY], format!("/proc/{number}/{folder}").as_bytes(), rest].concat());
        }
    }
    Ok(address.into())
}

/// Why the kernel would refuse to bind a socket that is in use.
fn refusal(domain: Domain, address: &[u8]) -> i32 {
    let (family, shortest) =
        (i32::from(u16::from_ne_bytes(field(address, 0))), if domain == Domain::IPV6 { 24 } else { 16 });
    let is_any = domain == Domain::IPV4 && family == libc::AF_UNSPEC && field(address, 4) == [0; 4];
    if address.len() < shortest || family == i32::from(domain) || is_any { libc::EINVAL } else { libc::EAFNOSUPPORT }
}

pub(super) fn bind(request: &Delegated<'_>, domain: Domain) -> io::Result<()> {
    let length = Some(request.call.args[2] as u32 as usize).filter(|&length| length <= sockaddr::MAX_LENGTH);
    let address = request.read(request.call.args[1], length.ok_or_else(|| errno(libc::EINVAL))?)?;
    if request.is_guarded() {
        return Err(errno(refusal(domain, &address)));
    }
    let is_bound = || {
        let own = request.socket.local_addr();
        own.is_ok_and(|own| own.as_socket().map_or(!own.is_unnamed(), |own| own.port() != 0))
    };
    request.once(|| bind_to(request, domain, &address), is_bound)
}

fn bind_to(request: &Delegated<'_>, domain: Domain, address: &[u8]) -> io::Result<()> {
    let (is_ip, port) = (matches!(domain, Domain::IPV4 | Domain::IPV6), u16::from_be_bytes(field(address, FAMILY)));
    let path = path(address).filter(|_| domain == Domain::UNIX);
    let is_ruled = path.is_some() || (is_ip && tcp::is_tcp(request.socket));
    let rule_sets = match &request.rule_sets {
        _ if !is_ruled => &[][..],
        Some(rule_sets) => rule_sets,
        None => return Err(errno(libc::EACCES)),
    };
    let needs_no_right = match is_ip {
        true => request.first_unprivileged_port.is_some_and(|first| port == 0 || port >= first),
        false => domain == Domain::UNIX && path.is_none(),
    };
    if needs_no_right && rule_sets.is_empty() {
        return tcp::bind_raw(request.socket, address);
    }
    let caller = request.caller()?;
    let address = path.map_or_else(|| Ok(address.into()), |path| without_self(address, path, &caller))?;
    let relative = path.is_some_and(|path| !path.starts_with(b"/"));
    caller.run(relative, rule_sets, || tcp::bind_raw(request.socket, &address))
}
