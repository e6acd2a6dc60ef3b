// The daemon's objects, as dbus/io.bypassd.Bypass1.xml describes them.

export const NAME = "io.bypassd.Bypass1";
export const ROOT = "/io/bypassd/Bypass1";
export const MANAGER = `${NAME}.Manager`;
export const NETWORK = `${NAME}.Network`;
export const NODE = `${NAME}.Node`;
export const CONTAINER = `${NAME}.Container`;

/** Connections, by the name of a reason or of a way. */
export type Counts = Record<string, number>;

export interface Manager {
  KernelLack: string;
  SettingsProblem: string;
  Reasons: Record<string, string>;
  UsualReasons: string[];
  Cures: Record<string, string>;
}

export interface Network {
  path: string;
  Id: string;
  Name: string;
  Mode: string;
  ConfiguredMode: string;
  Internal: boolean;
  Subnets: string[];
  Options: Record<string, string>;
  Containers: string[];
  Local: string;
  Notice: string;
  PolicyProblem: string;
  Joined: boolean;
  ConsulReachable: boolean;
  ClusterProblem: string;
  Endpoints: number;
  Revision: number;
}

/** Whether the network was created with mode=multinode, whatever its mode is now. */
export const isMultinode = (network: Network): boolean => network.ConfiguredMode === "multinode";

export type Policy = [
  mode: string,
  lengths: Record<string, number>,
  rules: [list: string, rule: string, untilSeconds: number][],
];

export interface Node {
  path: string;
  Name: string;
  Network: string;
  NetworkId: string;
  Address: string;
  Subnets: string[];
  ThisHost: boolean;
  Alive: boolean;
  Unreachable: boolean;
  Endpoints: number;
}

export type Endpoint = [network: string, node: string, container: string, aliases: string[], address: string];

export interface Container {
  path: string;
  Id: string;
  Name: string;
  Networks: string[];
  Addresses: string[];
  Ports: [protocol: string, hostAddress: string, hostPort: number, containerPort: number][];
  Mode: string;
  ModeLimit: string;
  Supervised: boolean;
  Reason: string;
  ReasonText: string;
  Notice: string;
  Guard: string;
  GuardText: string;
  SwitchedIn: number;
  SwitchedOut: number;
  Ways: Counts;
  Left: Counts;
  Relayed: Counts;
  Refused: Counts;
}

export interface Model {
  manager: Manager;
  networks: Network[];
  containers: Container[];
  nodes: Node[];
}

export type Connection = [
  id: number,
  containerId: string,
  container: string,
  direction: "in" | "out",
  local: string,
  peer: string,
  state: string,
  sent: number,
  received: number,
  roundTripMicroseconds: number,
  pid: number,
  way: string,
];

/** The fields of LogRecord in dbus/io.bypassd.Bypass.varlink, as text. */
export type LogRecord = Partial<Record<string, string>>;

export type Totals = [
  id: string,
  name: string,
  open: number,
  switchedSent: number,
  switchedReceived: number,
  bridgeSent: number,
  bridgeReceived: number,
];

export type Traffic = [microseconds: number, containers: Totals[]];

export type Explanation = [
  switched: boolean,
  reason: string,
  text: string,
  network: string,
  source: string,
  hostInterface: string,
  way: string,
  node: string,
];
