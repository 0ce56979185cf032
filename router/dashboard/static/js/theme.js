// Light or dark: the system's choice until the button is pressed.

const SETTING = "rollout-router theme";
const button = document.getElementById("theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (localStorage.getItem(SETTING) ?? (system.matches ? "dark" : "light")) === "dark";

function apply() {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  button.textContent = isDark() ? "Light" : "Dark";
  button.ariaLabel = `${button.textContent} theme`;
}

button.addEventListener("click", () => {
  localStorage.setItem(SETTING, isDark() ? "light" : "dark");
  apply();
});
system.addEventListener("change", apply);
apply();
