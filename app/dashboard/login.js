import "./theme.js";

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const error = document.querySelector(".error");
  try {
    const authorization = `Bearer ${document.querySelector("#key").value.trim()}`;
    const answer = await fetch("/admin/session", { method: "POST", headers: { authorization } });
    if (answer.ok) location.reload();
    else error.textContent = answer.status < 500 ? "That is not the admin key." : "The database is unavailable.";
  } catch {
    error.textContent = "The key could not be sent. Check it, and that the server is running.";
  }
};
