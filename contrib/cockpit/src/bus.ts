const TIMEOUT_MS = 15_000;

/** One name on the user's session bus. */
export class Peer {
  readonly client: DBusClient;

  constructor(name: string) {
    this.client = cockpit.dbus(name, { bus: "session" });
  }

  /** `type` is the signature of `args`. Given it, Cockpit need not introspect each object. */
  async call<Reply>(path: string, iface: string, method: string, type = "", ...args: unknown[]): Promise<Reply> {
    return this.client.call<Reply>(path, iface, method, args, { type, timeout: TIMEOUT_MS });
  }
}

/** The text of an error from a call or a command. */
export function messageOf(error: unknown): string {
  const { message, problem } = error as { message?: string; problem?: string };
  return (message || problem || String(error)).trim();
}
