//! Which devices a request's selectors pick, and which term is to blame if none.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::DeviceSelector;

use super::{Cause, DESCRIBE, Explanation, Walk, cannot_tell, requests::Wish};
use crate::{
    market::{Offer, amount},
    selector::{Evaluator, Failure, Selector, terms},
};

fn expressions(selectors: &Option<Vec<DeviceSelector>>) -> impl Iterator<Item = &str> {
    selectors.iter().flatten().filter_map(|selector| Some(selector.cel.as_ref()?.expression.as_str()))
}

/// As in the scheduler, one failure on a device of the class ends the search, unless that device is taken.
pub(super) fn matching<'a>(
    evaluator: &mut Evaluator,
    wish: &Wish,
    offers: &[&'a Offer<'a>],
) -> Walk<Vec<&'a Offer<'a>>> {
    let (mut left, request, mut passed_over) = (offers.to_vec(), &wish.terms.name, None);
    let not_understood =
        |cause| cannot_tell(format!("it cannot evaluate a selector of request {request} ({cause})"), DESCRIBE);
    for expression in expressions(&wish.class.spec.selectors).chain(expressions(&wish.terms.selectors)) {
        let selector = Selector::new(expression).map_err(not_understood)?;
        for offer in std::mem::take(&mut left) {
            match evaluator.matches(&selector, offer) {
                Ok(matches) => left.extend(matches.then_some(offer)),
                Err(Failure::NotUnderstood(cause)) => return Err(not_understood(cause)),
                Err(Failure::MissingKey(key)) if offer.is_taken => passed_over = Some((key, offer)),
                Err(Failure::MissingKey(key)) => return Err(missing_attribute(request, &key, offer, offers)),
            }
        }
    }
    if let Some((key, offer)) = passed_over.filter(|_| left.is_empty()) {
        return Err(missing_attribute(request, &key, offer, offers));
    }
    let asked = wish.terms.capacity.iter().flat_map(|capacity| capacity.requests.iter().flatten());
    left.retain(|offer| asked.clone().all(|(name, least)| offer.capacity(name) >= Some(amount(least))));
    Ok(left)
}

fn missing_attribute(request: &str, key: &str, offer: &Offer, all: &[&Offer]) -> Explanation {
    let (device, node) = (&offer.device.name, offer.node.unwrap_or("the cluster"));
    let message = format!(
        "The selector of request {request} reads the attribute {key}, which is missing on {device} of {node}, and that fails the whole allocation"
    );
    let cure = match all.iter().any(|other| other.driver == offer.driver && value_of(other, key).is_some()) {
        true => format!("Guard it: has(device.attributes[\"{}\"].{key}) && …", offer.driver),
        false => format!(
            "Correct its name or domain, or guard it with has(); {} has {}",
            offer.driver,
            keys_of(offer).collect::<Vec<_>>().join(", ")
        ),
    };
    Cause::MissingAttribute.says(message, cure)
}

fn keys_of<'a>(offer: &Offer<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
    let (attributes, capacities) = (offer.device.attributes.iter().flatten(), offer.device.capacity.iter().flatten());
    attributes.map(|(name, _)| name.as_str()).chain(capacities.map(|(name, _)| name.as_str()))
}

/// `key` has no domain.
fn value_of(offer: &Offer, key: &str) -> Option<String> {
    let name = keys_of(offer).find(|name| name.rsplit('/').next() == Some(key))?;
    let capacity = || Some(offer.device.capacity.as_ref()?.get(name)?.value.0.clone());
    offer.attribute(name).or_else(capacity)
}

/// The first term that leaves no device.
pub(super) struct Mismatch {
    pub(super) is_of_class: bool,
    pub(super) term: String,
    /// What the devices that got so far have for the keys that it reads.
    pub(super) values: String,
}

pub(super) fn mismatch(evaluator: &mut Evaluator, wish: &Wish, offers: &[&Offer]) -> Mismatch {
    let of_class = expressions(&wish.class.spec.selectors).flat_map(terms).map(|term| (true, term));
    let mut left = offers.to_vec();
    for (is_of_class, term) in
        of_class.chain(expressions(&wish.terms.selectors).flat_map(terms).map(|term| (false, term)))
    {
        let Ok(selector) = Selector::new(&term.expression) else { continue };
        let passing: Vec<_> =
            left.iter().copied().filter(|offer| evaluator.matches(&selector, offer) == Ok(true)).collect();
        if passing.is_empty() {
            return Mismatch { is_of_class, values: values_in(&term.written, &left), term: term.written };
        }
        left = passing;
    }
    let asked = wish.terms.capacity.iter().flat_map(|capacity| capacity.requests.iter().flatten());
    let term = asked.map(|(name, least)| format!("{name} >= {}", least.0)).collect::<Vec<_>>().join(" && ");
    Mismatch { is_of_class: left.is_empty(), values: values_in(&term, &left), term }
}

fn values_in(term: &str, offers: &[&Offer]) -> String {
    // A domain such as `gpu.nvidia.com` names no key.
    let quoted_or_not =
        term.split(['"', '\'']).enumerate().filter(|(index, text)| index % 2 == 0 || !text.contains('.'));
    let words: BTreeSet<_> = quoted_or_not
        .flat_map(|(_, text)| text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '.'))
        .collect();
    let keys: BTreeSet<_> =
        words.iter().flat_map(|path| path.split('.').skip(usize::from(path.contains('.')))).collect();
    let described = keys.into_iter().filter_map(|key| {
        let value = |offer: &&Offer| {
            if key == "driver" && words.contains("device.driver") {
                Some(offer.driver.into())
            } else {
                value_of(offer, key)
            }
        };
        let values: BTreeSet<_> = offers.iter().filter_map(value).collect();
        (!values.is_empty())
            .then(|| format!("{key} is {}", values.into_iter().take(12).collect::<Vec<_>>().join(" or ")))
    });
    described.collect::<Vec<_>>().join("; ")
}
