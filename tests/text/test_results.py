from regraft.text.results import Completion, Piece, Score


def test_reprs_stay_short():
    completion = Completion(3, [1] * 999, [2] * 999, "word " * 999, "length", logprobs=[-1.0] * 999)
    for result in (completion, Piece("x" * 999, [2] * 999, completion), Score([2] * 999, [-1.0] * 999, True)):
        assert len(repr(result)) < 160
        assert "999" in repr(result)


def test_text_stays_text_in_html():
    html = Completion(0, [1], [2], "</pre><b>bold</b> &amp;", "eos")._repr_html_()
    assert "<b>" not in html
    assert "&lt;/pre&gt;&lt;b&gt;bold&lt;/b&gt; &amp;amp;" in html
