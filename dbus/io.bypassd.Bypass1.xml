<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
 "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<!--
  The name io.bypassd.Bypass1, on the user's session bus. It is activatable.

  /io/bypassd/Bypass1                  Manager, and org.freedesktop.DBus.ObjectManager
  /io/bypassd/Bypass1/network/NAME     Network, for each bypass network, in use or not
  /io/bypassd/Bypass1/container/ID     Container, for each running container on one
  /io/bypassd/Bypass1/node/NETWORK_ID  Node, for each host on each multinode network

  Every property that is not const signals its changes, counts about once a second.
  A mode is "off", "egress", "full" or "multinode". A way is "host", "remote", "pair" or "sockmap".
  An empty string stands for "none".
  Errors are io.bypassd.Bypass1.Error.{NoSuchNetwork,NoSuchContainer,InvalidArgument,AccessDenied,Failed}.
-->
<node>
  <interface name="io.bypassd.Bypass1.Manager">
    <!-- By name, ID, or the start of an ID. -->
    <method name="GetNetwork">
      <arg name="name" type="s" direction="in"/>
      <arg name="network" type="o" direction="out"/>
    </method>
    <method name="GetContainer">
      <arg name="name" type="s" direction="in"/>
      <arg name="container" type="o" direction="out"/>
    </method>
    <!--
      The open connections of all containers, but for those on the bridge. A relayed client of a published port has
      the way "relay" or "udp", and 0 for its round-trip time and its process.
      Each is (id, container's ID, container's name, direction "in" or "out", local address, peer address,
      TCP state, bytes sent, bytes received, round-trip time in microseconds, process ID on the host, way).
    -->
    <method name="ListConnections">
      <arg name="connections" type="a(tssssssttuus)" direction="out"/>
    </method>
    <!-- By a connection's id: the address that the server sees, where that is not the peer's. -->
    <method name="ListShownAddresses">
      <arg name="addresses" type="a{ts}" direction="out"/>
    </method>
    <!--
      The TCP ports on which containers of multinode networks listen, on all live nodes. Each is (network, node,
      container, aliases, ADDRESS:PORT). "filter" keeps those that have the text in some field, and "total" counts
      them. Only the first "limit" are given, unless that is 0. A network's Revision says when to ask again.
    -->
    <method name="ListEndpoints">
      <arg name="filter" type="s" direction="in"/>
      <arg name="limit" type="u" direction="in"/>
      <arg name="endpoints" type="a(sssass)" direction="out"/>
      <arg name="total" type="u" direction="out"/>
    </method>
    <!--
      Byte totals, to be polled; a rate is the difference of two answers. For each container:
      (ID, name, open switched connections, switched bytes sent, received, bridge bytes sent, received).
      The switched bytes lack those of the connections that ListUncounted counts.
    -->
    <method name="GetTraffic">
      <arg name="monotonic_usec" type="t" direction="out"/>
      <arg name="containers" type="a(ssutttt)" direction="out"/>
    </method>
    <!-- By a container's ID: how many of its switched connections are missing from its totals, if any are. -->
    <method name="ListUncounted">
      <arg name="uncounted" type="a{st}" direction="out"/>
    </method>
    <!--
      The newest records of the connection log, oldest first: "limit" of them, and at most 1000. "container" and "since"
      are as for `bypassctl log`, or empty. The keys are the fields of LogRecord in io.bypassd.Bypass.varlink.
    -->
    <method name="ReadLog">
      <arg name="container" type="s" direction="in"/>
      <arg name="since" type="s" direction="in"/>
      <arg name="limit" type="u" direction="in"/>
      <arg name="records" type="aa{ss}" direction="out"/>
    </method>
    <!-- What the kernel lacks, if that keeps containers from being supervised. -->
    <property name="KernelLack" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- Why settings.json is not in use, with the cure; or empty. -->
    <property name="SettingsProblem" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- The reasons that are no sign of trouble, such as a connection to localhost. -->
    <property name="UsualReasons" type="as" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- What a user can do, for some of the keys of Reasons and the values of a container's Reason. -->
    <property name="Cures" type="a{ss}" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- A clause for people, for each key of a container's Left, Relayed and Refused. -->
    <property name="Reasons" type="a{ss}" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- Why the seal does not hold on this host, if it does not. Every container then has the pin. -->
    <property name="SealLack" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <property name="Version" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
  </interface>

  <interface name="io.bypassd.Bypass1.Network">
    <!-- Takes effect at once, and lasts until it is set again. Each notice names a container that needs a restart. -->
    <method name="SetMode">
      <arg name="mode" type="s" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- The fields of GetPolicy in io.bypassd.Bypass.varlink. A "limit" of 0 gives all rules. -->
    <method name="GetPolicy">
      <arg name="limit" type="u" direction="in"/>
      <arg name="mode" type="s" direction="out"/>
      <arg name="lists" type="a{su}" direction="out"/>
      <arg name="rules" type="a(sst)" direction="out"/>
    </method>
    <!-- To "allow", "deny", "allow_from" or "deny_from", for good if "seconds" is 0. @PATH stands for a file. -->
    <method name="AddRules">
      <arg name="list" type="s" direction="in"/>
      <arg name="rules" type="as" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- From that list, or from all if "list" is empty. -->
    <method name="RemoveRules">
      <arg name="list" type="s" direction="in"/>
      <arg name="rules" type="as" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- "enforce" or "audit". -->
    <method name="SetPolicyMode">
      <arg name="mode" type="s" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- Of a network with the option "inspect", as PEM. -->
    <method name="GetAuthority">
      <arg name="certificate" type="s" direction="out"/>
    </method>
    <!-- Gives this host new keys in a multinode network's cluster. -->
    <method name="ReplaceKey"/>
    <!-- Why its policy cannot be read or applied. Nothing is allowed meanwhile. -->
    <property name="PolicyProblem" type="s" access="read"/>
    <!-- For a multinode network: whether Consul gives its secret to a container, which has no token. -->
    <method name="CheckSecret">
      <arg name="readable" type="b" direction="out"/>
    </method>
    <!-- Frees the lease of a dead node, which is given by name, ID, or the start of an ID. -->
    <method name="RemoveNode">
      <arg name="node" type="s" direction="in"/>
    </method>
    <!-- The mode that the network was created with. -->
    <property name="ConfiguredMode" type="s" access="read"/>
    <!-- The IDs of its running containers. -->
    <property name="Containers" type="as" access="read"/>
    <property name="Id" type="s" access="read"/>
    <!-- It has no route to the outside, so nothing is switched. -->
    <property name="Internal" type="b" access="read"/>
    <!-- The mode in effect. -->
    <property name="Mode" type="s" access="read"/>
    <property name="Name" type="s" access="read"/>
    <!-- The bypass driver's other options, such as exclude and cluster_subnet. -->
    <property name="Options" type="a{ss}" access="read"/>
    <property name="Subnets" type="as" access="read"/>
    <!-- The way between its containers that is in effect: "bridge", "pair" or "sockmap". -->
    <property name="Local" type="s" access="read"/>
    <!-- A clause for people, if that is not the way that was asked for, or its tunnel does not work. -->
    <property name="Notice" type="s" access="read"/>
    <!-- The rest is false, empty or 0 unless ConfiguredMode is "multinode". -->
    <property name="Joined" type="b" access="read"/>
    <property name="ConsulReachable" type="b" access="read"/>
    <!-- What last went wrong, while it lasts. -->
    <property name="ClusterProblem" type="s" access="read"/>
    <!-- The number of endpoints on all live nodes. -->
    <property name="Endpoints" type="u" access="read"/>
    <!-- Changes whenever ListEndpoints may give something else. -->
    <property name="Revision" type="t" access="read"/>
  </interface>

  <interface name="io.bypassd.Bypass1.Node">
    <!-- Its node port, as ADDRESS:PORT. -->
    <property name="Address" type="s" access="read"/>
    <property name="Alive" type="b" access="read"/>
    <property name="Endpoints" type="u" access="read"/>
    <!-- Unique on its network. -->
    <property name="Id" type="s" access="read"/>
    <property name="Name" type="s" access="read"/>
    <property name="Network" type="s" access="read"/>
    <property name="NetworkId" type="s" access="read"/>
    <!-- The subnets that it has leased. -->
    <property name="Subnets" type="as" access="read"/>
    <property name="ThisHost" type="b" access="read"/>
    <!-- It is alive, but its node port does not answer. For this host: other nodes say so. -->
    <property name="Unreachable" type="b" access="read"/>
  </interface>

  <interface name="io.bypassd.Bypass1.Container">
    <!-- Sets ModeLimit, until the container stops. -->
    <method name="SetMode">
      <arg name="mode" type="s" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- What a connect to HOST:PORT would meet now. Results after "text" need it switched. -->
    <method name="Explain">
      <arg name="destination" type="s" direction="in"/>
      <arg name="switched" type="b" direction="out"/>
      <arg name="reason" type="s" direction="out"/>
      <arg name="text" type="s" direction="out"/>
      <arg name="network" type="s" direction="out"/>
      <arg name="source" type="s" direction="out"/>
      <arg name="host_interface" type="s" direction="out"/>
      <arg name="way" type="s" direction="out"/>
      <arg name="node" type="s" direction="out"/>
    </method>
    <!-- The same for a client of a published port. "port" is [IP:]PORT[/udp], or empty for the first. -->
    <method name="ExplainClient">
      <arg name="client" type="s" direction="in"/>
      <arg name="port" type="s" direction="in"/>
      <arg name="switched" type="b" direction="out"/>
      <arg name="reason" type="s" direction="out"/>
      <arg name="text" type="s" direction="out"/>
      <arg name="network" type="s" direction="out"/>
      <arg name="source" type="s" direction="out"/>
      <arg name="host_interface" type="s" direction="out"/>
      <arg name="way" type="s" direction="out"/>
      <arg name="node" type="s" direction="out"/>
    </method>
    <!--
      Opens all of the ports or none, until the container or its pod stops. Each mapping is as -p takes it.
      The results are as in Ports.
    -->
    <method name="Publish">
      <arg name="mappings" type="as" direction="in"/>
      <arg name="ports" type="a(ssqq)" direction="out"/>
    </method>
    <!-- Closes all of the ports or none. Each is [IP:]PORT[-PORT][/udp]. -->
    <method name="Unpublish">
      <arg name="host_ports" type="as" direction="in"/>
      <arg name="ports" type="a(ssqq)" direction="out"/>
    </method>
    <!-- As the Manager's, for this container. -->
    <method name="ListConnections">
      <arg name="connections" type="a(tssssssttuus)" direction="out"/>
    </method>
    <!-- On bypass networks, each with its prefix length. -->
    <property name="Addresses" type="as" access="read"/>
    <!-- What keeps it from using a host socket twice, if it is supervised: "seal", "pin" or "seal+pin". -->
    <property name="Guard" type="s" access="read"/>
    <!-- Why that includes the pin: a stable name. -->
    <property name="GuardReason" type="s" access="read"/>
    <!-- A clause for people on the guard. -->
    <property name="GuardText" type="s" access="read"/>
    <property name="Id" type="s" access="read"/>
    <!-- Outbound connections that stayed on the bridge, by reason. -->
    <property name="Left" type="a{st}" access="read"/>
    <!-- The mode in effect: the highest of its networks', capped by ModeLimit; "off" unless it is supervised. -->
    <property name="Mode" type="s" access="read"/>
    <!-- Its own cap, from the annotation io.bypassd.mode or SetMode; "multinode" if it has none. -->
    <property name="ModeLimit" type="s" access="read"/>
    <property name="Name" type="s" access="read"/>
    <!-- The names of its bypass networks. -->
    <property name="Networks" type="as" access="read"/>
    <!-- A clause for people, if it needs a restart to get the mode that is now asked for. -->
    <property name="Notice" type="s" access="read"/>
    <!-- The ID of the container whose network namespace it uses: its own, or a pod's infra container's. -->
    <property name="Owner" type="s" access="read"/>
    <!-- Each is (protocol, host address, host port, container port). In a pod, the owner has them. -->
    <property name="Ports" type="a(ssqq)" access="read"/>
    <!-- Why it is not supervised: a stable name, and a clause for people. -->
    <property name="Reason" type="s" access="read"/>
    <property name="ReasonText" type="s" access="read"/>
    <!-- Connections that were refused, by reason. -->
    <property name="Refused" type="a{st}" access="read"/>
    <!-- Clients of published ports that went through the relay, by reason. In a pod, the owner has them. -->
    <property name="Relayed" type="a{st}" access="read"/>
    <property name="Supervised" type="b" access="read"/>
    <property name="SwitchedIn" type="t" access="read"/>
    <property name="SwitchedOut" type="t" access="read"/>
    <!-- The switched connections of both directions, by way. -->
    <property name="Ways" type="a{st}" access="read"/>
  </interface>
</node>
