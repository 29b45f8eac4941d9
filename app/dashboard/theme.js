// Light or dark: the system's choice, until the operator makes one.

const system = matchMedia("(prefers-color-scheme: dark)");

export const theme = () => localStorage.theme ?? (system.matches ? "dark" : "light");

export function switchTheme() {
  localStorage.theme = theme() === "dark" ? "light" : "dark";
  apply();
}

function apply() {
  document.documentElement.style.colorScheme = theme();
}

system.onchange = apply;
apply();
