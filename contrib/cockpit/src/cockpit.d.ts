// The part of Cockpit's base1/cockpit.js that the panel uses.

interface DBusMatch {
  path_namespace?: string;
  member?: string;
  arg0?: string;
}

interface DBusClient {
  call<Reply>(
    path: string,
    iface: string,
    method: string,
    args: unknown[],
    options: { type: string; timeout: number },
  ): PromiseLike<Reply>;
  subscribe<Args>(match: DBusMatch, handler: (path: string, iface: string, member: string, args: Args) => void): void;
  close(): void;
}

declare const cockpit: {
  /** Whether the shell is showing another page. */
  hidden: boolean;
  dbus(name: string, options: { bus: "session" }): DBusClient;
  spawn(argv: string[], options: { err: "message" }): PromiseLike<string>;
  user(): PromiseLike<{ home: string }>;
  jump(path: string): void;
  format_bytes(bytes: number): string;
  format_bits_per_sec(bits: number): string;
  addEventListener(event: "visibilitychange", listener: () => void): void;
  removeEventListener(event: "visibilitychange", listener: () => void): void;
};
