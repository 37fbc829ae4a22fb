"""The pure rules of a GPU's health."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_dra.devices.health import WELL, Vitals

CLEAN = Vitals(0, 0, False, 1000)
LOST, SILENT, BY_HAND = "lost", "silent", "by hand"


def after(*news, ignored=()):
    health = WELL
    for item in news:
        if isinstance(item, int):
            health = health.after_xid(item, frozenset(ignored))
        elif isinstance(item, Vitals):
            health = health.after_vitals(item)
        elif item == BY_HAND:
            health = health.cleared_by_hand()
        else:
            health = health.after_failure("cause", lost=item == LOST)
    return health


def verdict(*news, **options):
    fault = after(*news, **options).fault
    return fault and (fault.xid, fault.unreachable)


@pytest.mark.parametrize("xid", [8, 13, 31, 43, 45, 63, 68, 92, 109, 137, 154])
def test_application_faults_contained_errors_and_advisories_change_nothing(xid):
    assert after(xid) == WELL


@pytest.mark.parametrize("xid", [48, 62, 64, 74, 79, 95, 119, 120, 140, 1, 200, 999])
def test_hardware_faults_and_unknown_codes_block(xid):
    assert verdict(xid) == (xid, False)


@pytest.mark.parametrize(
    ("news", "expected"),
    [
        ([Vitals(recovery_action=1)], (154, False)),
        ([Vitals(recovery_action=42)], (154, False)),
        ([Vitals(uncorrected_ecc=1)], (48, False)),
        ([Vitals(1, 1, True)], (64, False)),
        ([LOST], (None, True)),
        ([79, LOST], (79, True)),
        ([200, 119, 79, 48, 43], (79, False)),
        ([119, 200, 48], (119, False)),
    ],
)
def test_the_worst_fault_wins(news, expected):
    assert verdict(*news) == expected


@pytest.mark.parametrize(
    "news",
    [
        [119, Vitals(recovery_action=1), Vitals(recovery_action=0)],
        [48, Vitals(uncorrected_ecc=2), Vitals(uncorrected_ecc=0)],
        [79, LOST, SILENT, CLEAN],
        [200, CLEAN, Vitals(energy=5)],
        [SILENT, CLEAN],
        [Vitals(recovery_action=3), CLEAN],
    ],
)
def test_evidence_of_repair_clears_a_fault(news):
    assert after(*news) == WELL


@pytest.mark.parametrize(
    "news",
    [
        [119, CLEAN, CLEAN],
        [119, SILENT, CLEAN],
        [119, Vitals(recovery_action=1), Vitals()],
        [119, Vitals(recovery_action=3), CLEAN],
        [CLEAN, 119, Vitals(energy=5)],
        [200, CLEAN, 119, Vitals(energy=5)],
        [Vitals(1, 0, True), Vitals(0, 0, True)],
        [LOST, Vitals(recovery_action=2)],
    ],
)
def test_what_is_no_evidence_leaves_it(news):
    assert after(*news).fault


@given(st.lists(st.integers(1, 200) | st.sampled_from([SILENT, CLEAN, Vitals(), Vitals(3)])))
def test_no_news_short_of_a_reset_clears_an_xid(news):
    assert after(119, *news).fault


def test_clearing_by_hand_overrules_what_the_gpu_says_until_something_new_happens():
    sick = Vitals(1, 2, False)
    assert verdict(48, sick, BY_HAND, sick) is None
    assert verdict(48, sick, BY_HAND, Vitals(1, 2, True)) == (64, False)
    assert verdict(48, sick, BY_HAND, 119) == (119, False)
    assert verdict(48, sick, BY_HAND, CLEAN, sick) == (48, False)
    assert verdict(79, LOST, BY_HAND) == (79, True)
    assert verdict(119, sick, SILENT, BY_HAND, sick) == (119, False)


def test_an_ignored_xid_excuses_what_it_brings_about_and_nothing_from_before():
    wants_reset = Vitals(recovery_action=1)
    assert verdict(119, wants_reset, ignored=[119]) is None
    assert verdict(wants_reset, 119, wants_reset, ignored=[119]) == (154, False)
    assert verdict(119, 120, ignored=[119]) == (120, False)
    assert verdict(94, wants_reset, ignored=[94]) == (154, False)
    assert verdict(119, CLEAN, Vitals(energy=5), wants_reset, ignored=[119]) == (154, False)


def test_a_contained_error_excuses_its_ecc_count_alone():
    counted = Vitals(0, 1)
    assert verdict(94) is verdict(94, counted) is None
    assert verdict(94, Vitals(1, 1)) == (154, False)
    assert verdict(94, counted, 95) == (95, False)
    assert verdict(counted, 94, counted) == (48, False)
