from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation


def test_worst_cases_enlarge_and_step_by_keyboard(page, write_dataset, make_square, tmp_path):
    frames = {"<i>worst": (make_square(30), make_square(5)), "second": (make_square(30), make_square(20))}
    dataset, predictions = write_dataset(frames)
    run_evaluation(EvaluationJob([dataset], tmp_path / "out", predictions=predictions, redact=False))
    page.goto((tmp_path / "out/report.html").as_uri())
    thumbnail, dialog = page.locator(".cases img").first, page.locator("dialog")
    thumbnail.click()
    assert dialog.locator("img").bounding_box()["height"] > 2 * thumbnail.bounding_box()["height"]
    assert "<i>worst" in dialog.inner_text()
    page.keyboard.press("ArrowRight")
    assert "second" in dialog.inner_text()
    page.keyboard.press("Escape")
    assert dialog.is_hidden()


def test_comparison_table_fits_the_page(page, write_dataset, make_square, tmp_path):
    for name, size in (("baseline", 25), ("candidate", 4)):
        frames = {str(index): (make_square(30), make_square(size + index)) for index in range(3)}
        dataset, predictions = write_dataset(frames | {"empty": (make_square(0), make_square(0))}, predictions=name)
        run_evaluation(EvaluationJob([dataset], tmp_path / "scores" / name, predictions=predictions, redact=False))
    run_comparison([tmp_path / "scores/baseline", tmp_path / "scores/candidate"], tmp_path / "out")
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto((tmp_path / "out/report.html").as_uri())
    card = page.locator(".card", has_text="ΔSensitivity")
    assert card.evaluate("card => card.scrollWidth - card.clientWidth") == 0
