"""The recorded layouts of popular models reach the driver as large copies."""

import model_copies


def test_few_bytes_of_any_model_are_in_small_entries_and_rows_are_as_wide_as_pieces():
    counts = model_copies.count(chunks=1)
    for shape, *transfers in counts:
        piece_bytes = min(each.size_bytes for group in shape.pieces[0] for each in group)
        wanted_bytes = min(piece_bytes, model_copies.SMALL_BYTES)
        for entries in transfers:
            assert entries.small_share < 0.05, (shape.model, shape.ranks)
            assert entries.median_width_bytes >= wanted_bytes, (shape.model, shape.ranks)
    assert {each.shape.ranks for each in counts} == {1, 2, 8}


def test_only_plain_entries_count_as_small():
    entries = model_copies.Entries([(16 << 10, 1), (16 << 10, 3), (64 << 10, 1)])
    assert entries.small_share == 1 / 8
    assert entries.row_widths_bytes == {16 << 10}
