from regraft.cache.prefix import Branches, extend_keys


def keys_of(tokens, salt=b""):
    keys = []
    extend_keys(keys, tokens, len(tokens) // 2, 2, salt)
    return keys


def test_a_key_names_the_whole_prefix():
    first, second = keys_of([1, 2, 3, 4, 5, 6]), keys_of([1, 2, 9, 4, 5, 6])
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]


def test_salts_share_nothing():
    assert not set(keys_of([1, 2, 3, 4])) & set(keys_of([1, 2, 3, 4], b"adapter"))


def test_keys_can_be_extended_piecemeal():
    keys = keys_of([1, 2, 3])
    extend_keys(keys, [1, 2, 3, 4, 5, 6], 3, 2, b"")
    assert keys == keys_of([1, 2, 3, 4, 5, 6])


def test_a_branch_is_where_a_prompt_leaves_an_earlier_one():
    branches, first = Branches(), keys_of([1, 2, 3, 4, 5, 6])
    assert branches.observe(first) == 0
    assert not any(key in branches for key in first)
    assert branches.observe(keys_of([1, 2, 3, 4, 7, 8])) == 2
    assert [key in branches for key in first] == [False, True, False]


def test_a_prefix_is_forgotten_after_its_continuations(monkeypatch):
    monkeypatch.setattr(Branches, "LIMIT", 4)
    branches = Branches()
    branches.observe(keys_of([1, 2, 3, 4, 5, 6]))
    branches.observe(keys_of([7, 8, 9, 10]))
    assert branches.observe(keys_of([1, 2, 3, 4, 5, 6])) == 2
