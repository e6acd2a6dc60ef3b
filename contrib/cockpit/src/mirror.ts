import type { Peer } from "./bus";
import {
  CONTAINER,
  type Container,
  MANAGER,
  type Manager,
  type Model,
  NETWORK,
  type Network,
  NODE,
  type Node,
  ROOT,
} from "./model";

type Variants = Record<string, { v: unknown }>;
type Interfaces = Record<string, Variants>;

const ORDER = new Intl.Collator(undefined, { numeric: true });

/** A copy of one daemon's objects, which its signals keep current. */
export class Mirror {
  private objects: Record<string, Interfaces> = {};
  private manager: Variants = {};

  constructor(private readonly daemon: Peer) {}

  /** Subscribes before it reads, so that no change falls between the two. */
  async start(changed: () => void): Promise<void> {
    let loaded = false;
    const on = <Args>(member: string, apply: (path: string, args: Args) => void): void => {
      this.daemon.client.subscribe<Args>({ path_namespace: ROOT, member }, (path, _iface, _member, args) => {
        apply(path, args);
        if (loaded) changed();
      });
    };
    on<[string, Interfaces]>("InterfacesAdded", (_, [path, added]) => {
      this.objects[path] = { ...this.objects[path], ...added };
    });
    on<[string, string[]]>("InterfacesRemoved", (_, [path, removed]) => {
      if ([NETWORK, CONTAINER, NODE].some((iface) => removed.includes(iface)))
        Reflect.deleteProperty(this.objects, path);
    });
    on<[string, Variants]>("PropertiesChanged", (path, [iface, values]) => {
      Object.assign(this.objects[path]?.[iface] ?? {}, values);
    });

    const standard = "org.freedesktop.DBus";
    [this.manager] = await this.daemon.call<[Variants]>(ROOT, `${standard}.Properties`, "GetAll", "s", MANAGER);
    [this.objects] = await this.daemon.call<[typeof this.objects]>(
      ROOT,
      `${standard}.ObjectManager`,
      "GetManagedObjects",
    );
    loaded = true;
    changed();
  }

  model(): Model {
    return {
      manager: unwrap<Manager>(ROOT, this.manager),
      networks: this.all<Network>(NETWORK),
      containers: this.all<Container>(CONTAINER),
      nodes: this.all<Node>(NODE),
    };
  }

  private all<T extends { Name: string }>(iface: string): T[] {
    return Object.entries(this.objects)
      .flatMap(([path, { [iface]: properties }]) => (properties ? [unwrap<T>(path, properties)] : []))
      .sort((a, b) => ORDER.compare(a.Name, b.Name));
  }
}

function unwrap<T>(path: string, properties: Variants): T {
  return { path, ...Object.fromEntries(Object.entries(properties).map(([name, { v }]) => [name, v])) } as T;
}
