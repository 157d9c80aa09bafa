from regraft.cache.pool import Pool


def leave_idle(pool, *keys):
    numbers = [pool.take() for _ in keys]
    for number, key in zip(numbers, keys, strict=True):
        pool.publish(number, key)
        pool.give_back(number)
    return numbers


def test_a_number_is_in_use_until_its_last_user_leaves():
    pool = Pool(3, 3)
    number = pool.share(pool.take())
    pool.give_back(number)
    assert (pool.in_use, pool.available) == (1, 2)
    pool.give_back(number)
    assert (pool.in_use, pool.available) == (0, 3)


def test_freed_memory_is_used_before_new_memory():
    pool = Pool(100, 100)
    first, _ = pool.take(), pool.take()
    pool.give_back(first)
    assert pool.take() == first


def test_content_outlives_its_users_until_room_is_needed():
    pool = Pool(3, 3)
    a, b = leave_idle(pool, b"a", b"b")
    assert pool.take() not in (a, b)
    assert (pool.find(b"a"), pool.find(b"b")) == (a, b)
    assert pool.take() == a
    assert (pool.find(b"a"), pool.find(b"b")) == (None, b)


def test_the_least_recently_used_content_goes_first():
    pool = Pool(2, 2)
    a, b = leave_idle(pool, b"a", b"b")
    pool.give_back(pool.share(a))
    assert pool.take() == b


def test_idle_content_does_not_grow_memory_past_the_limit():
    pool = Pool(1000, 4)
    numbers = {leave_idle(pool, bytes([key]))[0] for key in range(100)}
    assert numbers == set(range(5))


def test_the_first_publisher_keeps_a_key():
    pool = Pool(2, 2)
    first, second = pool.take(), pool.take()
    pool.publish(first, b"a")
    pool.publish(second, b"a")
    assert pool.find(b"a") == first
    assert pool.is_writable(second)


def test_shared_and_published_numbers_are_not_writable():
    pool = Pool(3, 3)
    own, shared, published = pool.take(), pool.share(pool.take()), pool.take()
    pool.publish(published, b"a")
    assert [pool.is_writable(number) for number in (own, shared, published)] == [True, False, False]
