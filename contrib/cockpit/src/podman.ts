// The Podman commands that the panel runs.

import { messageOf } from "./bus";

const PREAMBLE = /^Error: (plugin .* failed: netavark: )?/;
/** Podman's and the plugin's errors name flags, where the dialog has fields. */
const FIELDS: Record<string, string> = {
  "--subnet": "Subnet",
  "--ipv6": "Add IPv6",
  "-o advertise": "Advertise",
  "-o cluster_subnet": "Cluster subnet",
  "-o consul": "Consul",
  "CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE": "Token file",
  CONSUL_HTTP_TOKEN_FILE: "Token file",
};

export const TEXTS = {
  name: "",
  subnet: "",
  exclude: "",
  host_ports: "",
  consul: "",
  cluster_subnet: "",
  advertise: "",
  tokenFile: "",
};
export const BLANK = { ...TEXTS, mode: "full", local: "bridge", ipv6: false, encrypt: false };
export type Settings = typeof BLANK;

/** Podman and the plugin judge the values, so the dialog takes just what the command line takes. */
function command(settings: Settings, home: string): string[] {
  const { name, mode, subnet, ipv6 } = settings;
  const tokenFile = settings.tokenFile.trim().replace(/^~(?=\/)/, () => home);
  const multinode = mode === "multinode";
  const options = [
    "mode",
    "local",
    "exclude",
    "host_ports",
    ...(multinode ? (["consul", "cluster_subnet", "advertise"] as const) : []),
  ] as const;
  return [
    // A token itself would show in the list of processes.
    ...(multinode && tokenFile ? ["env", `CONSUL_HTTP_TOKEN_FILE=${tokenFile}`] : []),
    ...["podman", "network", "create", "--driver=bypass"],
    ...subnet.split(/[\s,]+/).flatMap((range) => (range ? [`--subnet=${range}`] : [])),
    ...options.flatMap((option) => (settings[option].trim() ? [`--opt=${option}=${settings[option].trim()}`] : [])),
    ...(multinode && settings.encrypt ? ["--opt=encrypt=on"] : []),
    ...(ipv6 ? ["--ipv6"] : []),
    ...["--", name.trim()],
  ];
}

async function run(words: string[]): Promise<void> {
  try {
    await cockpit.spawn(words, { err: "message" });
  } catch (error) {
    const flags = new RegExp(`\`?(${Object.keys(FIELDS).join("|")})\`?`, "g");
    const message = messageOf(error).replace(PREAMBLE, "");
    throw new Error(
      message.replace(flags, (_, flag: string) => `the field “${FIELDS[flag]}”`),
      { cause: error },
    );
  }
}

export const createNetwork = async (settings: Settings): Promise<void> =>
  run(command(settings, (await cockpit.user()).home));

export const removeNetwork = (name: string): Promise<void> => run(["podman", "network", "rm", "--", name.trim()]);
