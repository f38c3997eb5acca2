//! The outdated items of release 0.1, as a thin layer over those that have replaced them.

#![allow(deprecated)]

mod backend;
mod hardware;
mod inputs;
mod survey;
mod text_errors;

pub use self::{
    backend::Backend,
    hardware::{Hardware, owners_of},
    inputs::Inputs,
    survey::{Reading, Survey},
};
