// Shows a worst case in a dialog that fills the window. The arrow keys step through all cases.
const dialog = document.getElementById("enlarged");
const cases = [...document.querySelectorAll(".cases figure")];
let currentIndex = 0;

function showCase(index) {
  currentIndex = (index + cases.length) % cases.length;
  const parts = [...cases[currentIndex].querySelectorAll("img, figcaption")];
  dialog.querySelector("figure").replaceChildren(...parts.map((part) => part.cloneNode(true)));
  if (!dialog.open) dialog.showModal();
}

cases.forEach((figure, index) => figure.querySelector("button").addEventListener("click", () => showCase(index)));
dialog.addEventListener("click", ({ target }) => {
  if (target.dataset.step) showCase(currentIndex + Number(target.dataset.step));
  else dialog.close();
});
dialog.addEventListener("keydown", ({ key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step) showCase(currentIndex + step);
});
