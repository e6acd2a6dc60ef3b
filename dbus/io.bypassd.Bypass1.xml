<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
 "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<!--
  The name io.bypassd.Bypass1, on the user's session bus. It is activatable.

  /io/bypassd/Bypass1                  Manager, and org.freedesktop.DBus.ObjectManager
  /io/bypassd/Bypass1/network/NAME     Network, for each bypass network, in use or not
  /io/bypassd/Bypass1/container/ID     Container, for each running container on one

  Every property that is not const signals its changes, counts about once a second.
  A mode is "off", "egress" or "full". An empty string stands for "none".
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
      The open, switched connections of all containers. Relayed ones and those on the bridge are not listed.
      Each is (id, container's ID, container's name, direction "in" or "out", local address, peer address,
      TCP state, bytes sent, bytes received, round-trip time in microseconds, process ID on the host).
    -->
    <method name="ListConnections">
      <arg name="connections" type="a(tssssssttuu)" direction="out"/>
    </method>
    <!--
      Byte totals, to be polled; a rate is the difference of two answers. For each container:
      (ID, name, open switched connections, switched bytes sent, received, bridge bytes sent, received).
      Switched bytes are sampled at each call, so those after a connection's last sample are missed.
      The totals start anew with the daemon.
    -->
    <method name="GetTraffic">
      <arg name="monotonic_usec" type="t" direction="out"/>
      <arg name="containers" type="a(ssutttt)" direction="out"/>
    </method>
    <!-- What the kernel lacks, if that keeps containers from being supervised. -->
    <property name="KernelLack" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <!-- A clause for people, for each key of a container's Left, Relayed and Refused. -->
    <property name="Reasons" type="a{ss}" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
    <property name="Version" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
  </interface>

  <interface name="io.bypassd.Bypass1.Network">
    <!-- Holds at once, and until it is set again. Each notice names a container that needs a restart. -->
    <method name="SetMode">
      <arg name="mode" type="s" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- The mode that the network was created with. -->
    <property name="ConfiguredMode" type="s" access="read"/>
    <!-- The IDs of its running containers. -->
    <property name="Containers" type="as" access="read"/>
    <property name="Id" type="s" access="read"/>
    <!-- It has no way out, so nothing is switched. -->
    <property name="Internal" type="b" access="read"/>
    <!-- The mode in effect. -->
    <property name="Mode" type="s" access="read"/>
    <property name="Name" type="s" access="read"/>
    <!-- The bypass driver's other options: exclude, outbound_interface, loopback. -->
    <property name="Options" type="a{ss}" access="read"/>
    <property name="Subnets" type="as" access="read"/>
  </interface>

  <interface name="io.bypassd.Bypass1.Container">
    <!-- Sets ModeLimit, until the container stops. -->
    <method name="SetMode">
      <arg name="mode" type="s" direction="in"/>
      <arg name="notices" type="as" direction="out"/>
    </method>
    <!-- What a connect to ADDRESS:PORT would meet now. No packet is sent. The last three are set if switched. -->
    <method name="Explain">
      <arg name="destination" type="s" direction="in"/>
      <arg name="switched" type="b" direction="out"/>
      <arg name="reason" type="s" direction="out"/>
      <arg name="text" type="s" direction="out"/>
      <arg name="network" type="s" direction="out"/>
      <arg name="source" type="s" direction="out"/>
      <arg name="host_interface" type="s" direction="out"/>
    </method>
    <!-- As the Manager's, for this container. -->
    <method name="ListConnections">
      <arg name="connections" type="a(tssssssttuu)" direction="out"/>
    </method>
    <!-- On bypass networks, each with its prefix length. -->
    <property name="Addresses" type="as" access="read"/>
    <property name="Id" type="s" access="read"/>
    <!-- Outbound connections that stayed on the bridge, by reason. -->
    <property name="Left" type="a{st}" access="read"/>
    <!-- The mode in effect: the highest of its networks', capped by ModeLimit; "off" unless it is supervised. -->
    <property name="Mode" type="s" access="read"/>
    <!-- Its own cap, from the annotation io.bypassd.mode or SetMode; "full" if it has none. -->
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
  </interface>
</node>
