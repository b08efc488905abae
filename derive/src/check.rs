//! Explains the mistakes that would otherwise surface as obscure errors in generated code.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Data, DeriveInput, Error, GenericParam, Result};

pub(crate) fn check(input: &DeriveInput) -> Result<()> {
    let name = &input.ident;
    match &input.data {
        Data::Union(_) => return Err(Error::new_spanned(name, "a tree is a struct or an enum, not a union")),
        Data::Enum(data) if data.variants.is_empty() => {
            return Err(Error::new_spanned(name, "a tree needs at least one variant"));
        }
        _ => {}
    }
    let unbounded = "a tree's parameters are types without bounds, such as `<T = Tensor>`";
    if let Some(clause) = &input.generics.where_clause {
        return Err(Error::new_spanned(clause, unbounded));
    }
    let is_plain = |param: &&GenericParam| matches!(param, GenericParam::Type(ty) if ty.bounds.is_empty());
    if let Some(param) = input.generics.params.iter().find(|param| !is_plain(param)) {
        return Err(Error::new_spanned(param, unbounded));
    }
    for form in crate::forms(input) {
        form.bindings().try_for_each(|(field, member, _)| crate::Settings::of(field, &member).map(drop))?;
    }
    let mut fields = crate::forms(input).into_iter().flat_map(|form| form.fields);
    match fields.find_map(|field| fixed_leaf(field.ty.to_token_stream())) {
        Some(leaf) => Err(Error::new_spanned(
            &leaf,
            format!(
                "write `T` in place of `{leaf}`, and declare `{name}<T = Tensor>`: \
                 `{name}` is then the traced form, and `{name}<Array>` holds real data"
            ),
        )),
        None => Ok(()),
    }
}

/// A mention of `Tensor` or `Array`, which would tie a field to one of the tree's two forms.
fn fixed_leaf(tokens: TokenStream) -> Option<Ident> {
    tokens.into_iter().find_map(|token| match token {
        TokenTree::Ident(ident) if ident == "Tensor" || ident == "Array" => Some(ident),
        TokenTree::Group(group) => fixed_leaf(group.stream()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use syn::parse_quote;

    use super::*;

    #[test]
    fn mistakes_are_explained() {
        let message = |input: DeriveInput| check(&input).unwrap_err().to_string();
        let fixed = message(parse_quote!(
            struct Mlp {
                layers: Vec<(usize, Tensor)>,
            }
        ));
        assert!(fixed.contains("declare `Mlp<T = Tensor>`"), "{fixed}");
        assert!(
            message(parse_quote!(
                struct Mlp<T: Clone>(T);
            ))
            .contains("without bounds")
        );
        assert!(
            message(parse_quote!(
                struct Mlp<'a, T>(&'a T);
            ))
            .contains("without bounds")
        );
        assert!(
            check(&parse_quote!(
                struct Mlp<T = Tensor>(T, f64);
            ))
            .is_ok()
        );
    }
}
