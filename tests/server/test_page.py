import browser
import pytest
import serving
import task_cases
import transformers
from serving import KEY, MARKUP, SYSTEM, user


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.new_tab(tmp_path_factory.mktemp("chromium")) as tab:
        yield tab


def texts(tab, selector):
    return tab.value(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")


def ask(tab, message):
    tab.wait_for("document.activeElement.id == 'message'")
    tab.enter(message)
    tab.wait_for("document.querySelector('.status').textContent && !send.disabled")


def test_it_asks_for_the_key_and_shows_both_answers_as_text(server, tab):
    tab.events.clear()
    tab.open(server.url)
    tab.wait_for("!login.hidden")
    tab.enter("wrong")
    tab.wait_for("!fault.hidden")
    tab.enter(KEY)
    tab.value("limit.value = 60")
    ask(tab, "Hi")
    turns = [{"role": "system", "content": SYSTEM}, user("Hi")]
    before = server.chat(turns, model="base", max_tokens=60).choices[0].message.content
    assert texts(tab, ".name") == ["base", "tuned"]
    assert texts(tab, ".answer") == [before, MARKUP]
    assert texts(tab, ".thought") == ["", "Hm"]
    assert texts(tab, "img, b") == []
    sent = [e["params"] for e in tab.events if e.get("method") == "Network.requestWillBeSent"]
    assert sent and all(each["request"]["url"].startswith((server.url, "data:")) for each in sent)
    ask(tab, "x" * 600)
    assert all("takes 512 tokens" in status for status in texts(tab, ".status"))


@pytest.mark.exhaustive
def test_a_classifier_gives_its_label(tab, tmp_path):
    kind, labels = transformers.BertForSequenceClassification, {0: "<b>a", 1: "<b>b"}
    with serving.running(task_cases.save_bert(tmp_path / "<i>", kind, id2label=labels)) as server:
        tab.open(server.url)
        ask(tab, "Hi")
        (row,) = server.ask("/predict", {"text": "Hi"})[1]["rows"]
    assert texts(tab, ".answer")[0].startswith(f'prediction: "{row["prediction"]}"')
    assert texts(tab, ".name") == ["<i>"] and texts(tab, "i, b") == []
