/** Follows the light or dark style that the user has chosen in Cockpit's shell. */
export function followTheme(): void {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const apply = (): void => {
    const style = localStorage.getItem("shell:style") ?? "auto";
    const dark = style === "auto" ? systemIsDark.matches : style === "dark";
    document.documentElement.classList.toggle("pf-v6-theme-dark", dark);
  };
  systemIsDark.addEventListener("change", apply);
  addEventListener("storage", apply);
  apply();
}
