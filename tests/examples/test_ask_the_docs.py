def test_it_quotes_a_passage_on_the_subject(example):
    answer = example("ask_the_docs.py", "row-level security policies for a PostgreSQL role").partition("\nFrom ")[2]
    assert ".md:" in answer.splitlines()[0] and "role" in answer
