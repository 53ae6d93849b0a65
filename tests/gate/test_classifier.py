"""The learned gate's promise, on generated streams."""

import random

import pytest

from wakegate.gate.classifier import Classifier, Labelled, fit, positives_needed

WORDS = ["".join(random.Random(n).choices("abcdefghijklmnopqrstuvwxyz", k=6)) for n in range(120)]


def rows(chance, count, leak):
    """A third matter. Each kind has words of its own, and takes the other's with the chance `leak`."""
    for _ in range(count):
        matters = chance.random() < 1 / 3
        own = (matters != (chance.random() < leak) for _ in range(5))
        yield " ".join(chance.choice(WORDS[:40] if each else WORDS[40:]) for each in own), matters


def skipped_share(classifier, texts):
    if classifier.threshold is None:
        return 0
    return sum(1 - classifier.judge(each).chance for each in texts) / len(texts)


@pytest.mark.long
def test_the_stated_confidence_is_honest():
    broken = skipping = 0
    for seed in range(40):
        chance = random.Random(seed)
        leak, recall = chance.uniform(0.05, 0.25), chance.choice([0.8, 0.9, 0.95])
        classifier = fit([Labelled(*each) for each in rows(chance, chance.randrange(250, 600), leak)], recall)
        later = [text for text, matters in rows(chance, 900, leak) if matters]
        broken += skipped_share(classifier, later) > 1 - recall
        skipping += classifier.threshold is not None
    assert broken <= 2 and skipping >= 30


@pytest.mark.parametrize("seed", range(5))
def test_labels_that_the_text_cannot_predict_skip_nothing(seed):
    chance = random.Random(seed)
    classifier = fit([Labelled(*each) for each in rows(chance, 900, 0.5)], 0.95)
    assert classifier.threshold is None and "tells too little" in classifier.why_not


@pytest.mark.parametrize("seed", range(3))
def test_the_recall_holds_while_it_learns_only_from_what_it_passes_on(seed):
    chance, labelled, classifier, missed, skipped = random.Random(seed), [], Classifier(), 0, 0
    stream = list(rows(chance, 3000, 0.2))
    for place, (text, matters) in enumerate(stream):
        if place % 300 == 0:
            classifier = fit(labelled, 0.9)
        opinion = None if classifier.threshold is None else classifier.judge(text)
        if not opinion or chance.random() < opinion.chance:
            labelled.append(Labelled(text, matters, opinion.chance if opinion else 1))
        else:
            missed, skipped = missed + matters, skipped + 1
    assert missed < 0.1 * sum(matters for _, matters in stream) and skipped > 600


def test_it_waits_for_enough_labels_of_rows_that_matter():
    labelled = [Labelled(*each) for each in rows(random.Random(0), 600, 0)]
    few = [each for each in labelled if not each.matters] + [each for each in labelled if each.matters][:58]
    assert positives_needed(0.95) == 59
    assert fit(few, 0.95).why_not == "it needs 1 more labels of rows that matter"


def test_a_new_kind_of_line_in_a_log_is_passed_on_and_known_ones_are_not():
    chance = random.Random(0)

    def line(words):
        return f"2027-01-08 10:{chance.randrange(10, 60)}:00 node-{chance.randrange(99)} {words}"

    kinds = {
        "INFO cache parity corrected": False,
        "INFO request served in 20 ms": False,
        "FATAL disk lost": True,
    }
    classifier = fit([Labelled(line(each), kinds[each]) for each in chance.choices([*kinds], k=400)], 0.95)
    assert classifier.judge(line("INFO cache parity corrected")).chance < 0.1
    assert classifier.judge(line("INFO cache controller on fire")).chance == 1


def test_it_stands_aside_after_misses_until_the_rows_that_matter_are_found_again():
    labelled = [Labelled(*each) for each in rows(random.Random(0), 600, 0.05)]
    labelled += [Labelled("a new kind of trouble", True, 0.5, was_low=True)] * 2
    assert "stands aside" in fit(labelled, 0.9).why_not
    assert fit(labelled + labelled[:100], 0.9).threshold is not None
