//! The pages of the manual, as tests read them.

use std::fs;

use gpudra_tests::repository;

/// The language and the text of each code block. `page` is a path in the repository.
pub fn code_blocks(page: &str) -> Vec<(String, String)> {
    let page = fs::read_to_string(repository().join(page)).unwrap();
    let fenced = page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    fenced.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}
