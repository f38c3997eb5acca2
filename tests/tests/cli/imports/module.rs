//! What the source of one module defines, brings into scope and mentions.

use std::collections::{BTreeMap, BTreeSet};

use syn::{
    Attribute, Expr, Ident, ImplItem, Item, ItemMod, Macro, Meta, Token, UseTree, Visibility,
    punctuated::Punctuated,
    visit::{self, Visit},
};

/// A path such as `crate::ledger::Ledger`, by its segments.
pub(super) type ItemPath = Vec<String>;

#[derive(Default)]
pub(super) struct Module {
    pub(super) children: Vec<ItemMod>,
    pub(super) defined: BTreeSet<String>,
    /// What each name from a `use` stands for. One inside a function counts for the whole module.
    pub(super) aliases: BTreeMap<String, ItemPath>,
    /// The paths in front of each `::*`.
    pub(super) globs: Vec<ItemPath>,
    /// Every path in the code and in a private `use`, where a glob ends in `*`. A re-export is not among them.
    pub(super) mentions: Vec<ItemPath>,
}

impl Module {
    pub(super) fn of(items: &[Item]) -> Self {
        let mut module = Self::default();
        for item in items {
            module.visit_item(item);
            if let (attributes, Some(name)) = attributes_and_name(item)
                && !is_for_tests(attributes)
            {
                module.defined.insert(name.to_string());
            }
        }
        module
    }

    /// Brings the leaves of a `use` into scope, and gives their paths.
    fn bring_into_scope(&mut self, prefix: &[String], tree: &UseTree) -> Vec<ItemPath> {
        let path_to = |name: &Ident| {
            if name == "self" && !prefix.is_empty() { prefix.to_vec() } else { joined(prefix, &name.to_string()) }
        };
        match tree {
            UseTree::Path(step) => self.bring_into_scope(&path_to(&step.ident), &step.tree),
            UseTree::Group(group) => group.items.iter().flat_map(|tree| self.bring_into_scope(prefix, tree)).collect(),
            UseTree::Name(leaf) => {
                let path = path_to(&leaf.ident);
                self.aliases.insert(path.last().unwrap().clone(), path.clone());
                vec![path]
            }
            UseTree::Rename(leaf) => {
                let path = path_to(&leaf.ident);
                self.aliases.insert(leaf.rename.to_string(), path.clone());
                vec![path]
            }
            UseTree::Glob(_) => {
                self.globs.push(prefix.to_vec());
                vec![joined(prefix, "*")]
            }
        }
    }
}

impl<'ast> Visit<'ast> for Module {
    fn visit_item(&mut self, item: &'ast Item) {
        let (attributes, _) = attributes_and_name(item);
        if is_for_tests(attributes) {
            return;
        }
        match item {
            Item::Mod(child) => self.children.push(child.clone()),
            Item::Use(import) => {
                let paths = self.bring_into_scope(&[], &import.tree);
                if matches!(import.vis, Visibility::Inherited) {
                    self.mentions.extend(paths);
                }
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        let is_test_method = matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs));
        if !is_test_method {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// Most macros take a list of expressions. What the others mention is missed, unless a `use` names it.
    fn visit_macro(&mut self, call: &'ast Macro) {
        self.visit_path(&call.path);
        if let Ok(arguments) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated) {
            for argument in &arguments {
                self.visit_expr(argument);
            }
        }
    }

    // The paths in `pub(super)` and in attributes name no item of the crate.
    fn visit_visibility(&mut self, _: &'ast Visibility) {}
    fn visit_attribute(&mut self, _: &'ast Attribute) {}
}

pub(super) fn joined(path: &[String], name: &str) -> ItemPath {
    let mut path = path.to_vec();
    path.push(name.to_owned());
    path
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) => list.path.is_ident("cfg") && list.tokens.to_string() == "test",
        _ => false,
    })
}

/// A module's name is left out, because modules are looked up by their paths.
fn attributes_and_name(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}
