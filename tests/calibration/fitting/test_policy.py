import re

import pytest

from edge_uq.calibration.fitting.policy import make_policy
from edge_uq.errors import UsageError


@pytest.mark.parametrize(
    ("critical", "harmless"),
    [
        ("akiec,bcc,mel,scc", "bkl,df,nv,vasc"),
        ("AK,SCCKA,MAL_OTH", "BEN_OTH,INF"),
        ("ACK", "NEV,SEK"),
        ("1_malignant", "0_benign,normal"),
        ("melanoma,Basal Cell Carcinoma,non-melanoma skin cancer", "nevus,seborrheic_keratosis,melanocytic_Nevi"),
    ],
)
def test_published_class_names_are_known(critical, harmless):
    assert make_policy(f"{harmless},{critical}".split(","), None).critical == tuple(critical.split(","))


@pytest.mark.parametrize(
    "name",
    ["MM", "mélanome", "Merkel", "other", "UNK", "atypical nevus", "not melanoma", "non-benign", "nv or mm", "2"],
)
def test_a_name_that_is_not_known_is_never_harmless_by_default(name):
    with pytest.raises(UsageError, match=f"harmless: {re.escape(name)}\\..*--critical"):
        make_policy(["bcc", name, "nv"], None)
    assert make_policy(["bcc", name, "nv"], [f"bcc,{name}"]).critical == ("bcc", name)
