//! The `Tree` derive of shardstep.

mod check;
mod settings;

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Data, DeriveInput, Field, Fields, Member, spanned::Spanned};

use self::settings::Settings;

/// Makes a struct or an enum a tree of tensors and plain values.
///
/// Tensors are written as a type parameter, as in `struct Mlp<T = Tensor> { up: T, down: T }`, so that
/// `Mlp` is the traced form and `Mlp<Array>` is real data. Every field must itself be a tree.
///
/// `#[tree(name = "attention.self")]` on a field gives it that text in paths, in the place of its own name. With an empty
/// text it adds nothing to them. `#[tree(default = 1e-5)]` is the field's value in a tree that is taken from a file.
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = syn::parse_macro_input!(input as DeriveInput);
    check::check(&input).map_or_else(syn::Error::into_compile_error, |()| expand(&input)).into()
}

/// A struct, or one variant of an enum.
struct Form<'a> {
    path: TokenStream,
    fields: &'a Fields,
}

fn forms(input: &DeriveInput) -> Vec<Form<'_>> {
    let name = &input.ident;
    match &input.data {
        Data::Struct(data) => vec![Form { path: quote!(#name), fields: &data.fields }],
        Data::Enum(data) => (data.variants.iter().map(|variant| (&variant.ident, &variant.fields)))
            .map(|(variant, fields)| Form { path: quote!(#name::#variant), fields })
            .collect(),
        Data::Union(_) => Vec::new(),
    }
}

impl Form<'_> {
    fn bindings(&self) -> impl Iterator<Item = (&Field, Member, Ident)> {
        let named = self.fields.iter().zip(self.fields.members()).enumerate();
        named.map(|(i, (field, member))| (field, member, format_ident!("field{i}", span = field.ty.span())))
    }

    fn pattern(&self) -> TokenStream {
        let path = &self.path;
        let fields = self.bindings().map(|(_, member, binding)| quote!(#member: #binding));
        quote!(#path { #(#fields),* })
    }

    /// A match arm that begins with `first`, and then makes the `call` for each field under the field's name.
    fn walk(&self, first: TokenStream, call: impl Fn(&Field, Ident) -> TokenStream) -> TokenStream {
        let pattern = self.pattern();
        let fields = self.bindings().map(|(field, member, binding)| {
            let (name, call) = (Settings::of(field, &member).unwrap_or_default().name, call(field, binding));
            quote!(walker.field(#name, |walker| #call);)
        });
        quote!(#pattern => { #first #(#fields)* })
    }

    /// The form, with each field as `file` has it.
    fn stored(&self) -> TokenStream {
        let path = &self.path;
        let fields = self.bindings().map(|(field @ Field { ty, .. }, member, _)| {
            match Settings::of(field, &member).unwrap_or_default() {
                Settings { default: Some(value), .. } => quote!(#member: #value),
                Settings { name, .. } => {
                    quote!(#member: file.field(#name, <#ty as ::shardstep::Tree>::stored)?)
                }
            }
        });
        quote!(#path { #(#fields),* })
    }

    /// A match arm that makes the same form from `method` of each field.
    fn rebuild(&self, method: impl Fn(&Field) -> TokenStream) -> TokenStream {
        let (path, pattern) = (&self.path, self.pattern());
        let leaves = quote!(leaves);
        let fields = self.bindings().map(|(field, member, binding)| {
            let method = method(field);
            quote_spanned!(field.ty.span()=> #member: #method(#binding, #leaves))
        });
        quote!(#pattern => #path { #(#fields),* },)
    }
}

fn expand(input: &DeriveInput) -> TokenStream {
    let name = &input.ident;
    let traced: Vec<_> = input.generics.type_params().map(|param| &param.ident).collect();
    let fed: Vec<_> = traced.iter().map(|param| format_ident!("Fed{param}")).collect();
    let forms = forms(input);
    let tree = |Field { ty, .. }: &Field| quote_spanned!(ty.span()=> <#ty as ::shardstep::Tree>);
    let feed = |Field { ty, .. }: &Field| quote_spanned!(ty.span()=> <_ as ::shardstep::Feed<#ty>>);
    let method = |owner: TokenStream, method: TokenStream| quote!(#owner::#method);
    let hidden = quote!(::shardstep::__private);
    let walks = |owner: &dyn Fn(&Field) -> TokenStream, method: TokenStream| {
        let call = |field: &Field, binding| {
            let owner = owner(field);
            quote!(#owner::#method(#binding, walker))
        };
        Vec::from_iter(forms.iter().enumerate().map(|(i, form)| form.walk(quote!(walker.variant(#i);), call)))
    };
    let (tensors, arguments) = (walks(&tree, quote!(tensors)), walks(&feed, quote!(arguments)));
    let parts = forms
        .iter()
        .map(|form| form.walk(quote!(), |_, part| quote!(#hidden::visit_part(#part, walker, visit))));
    let stored = matches!(input.data, Data::Struct(_)).then(|| forms[0].stored()).into_iter();
    let to_data = forms.iter().map(|form| form.rebuild(|field| method(tree(field), quote!(to_data))));
    let rebuild = forms.iter().map(|form| form.rebuild(|field| method(tree(field), quote!(rebuild))));
    let to_traced = forms.iter().map(|form| form.rebuild(|field| method(feed(field), quote!(to_traced))));
    quote! {
        #[automatically_derived]
        impl<#(#traced: ::shardstep::Tree),*> ::shardstep::Tree for #name<#(#traced),*> {
            type Data = #name<#(<#traced as ::shardstep::Tree>::Data),*>;
            fn tensors(&self, walker: &mut #hidden::Walker<::shardstep::Tensor>) {
                match self { #(#tensors)* }
            }
            fn to_data(&self, leaves: &mut #hidden::Arrays) -> <Self as ::shardstep::Tree>::Data {
                match self { #(#to_data)* }
            }
            fn rebuild(&self, leaves: &mut #hidden::Inputs) -> Self {
                match self { #(#rebuild)* }
            }
            fn parts(&mut self, walker: &mut #hidden::Walker<()>, visit: &mut #hidden::Visitor) {
                match self { #(#parts)* }
            }
            #(fn stored(file: &mut #hidden::Stored) -> ::shardstep::Result<Self> {
                ::core::result::Result::Ok(#stored)
            })*
        }

        #[automatically_derived]
        impl<#(#traced: ::shardstep::Data),*> ::shardstep::Data for #name<#(#traced),*> {
            type Traced = #name<#(<#traced as ::shardstep::Data>::Traced),*>;
        }

        #[automatically_derived]
        impl<#(#traced: ::shardstep::Tree),*> ::shardstep::Param for #name<#(#traced),*> {
            type Held = Self;
            type Lent<'a> = Self;
            fn lend(held: &mut #hidden::Held<Self>) -> Self {
                held.take()
            }
        }

        #[automatically_derived]
        impl<#(#traced: ::shardstep::Tree, #fed: ::shardstep::Feed<#traced>),*>
            ::shardstep::Feed<#name<#(#traced),*>> for #name<#(#fed),*>
        {
            fn arguments<'a>(&'a self, walker: &mut #hidden::Walker<#hidden::Argument<'a>>) {
                match self { #(#arguments)* }
            }
            fn to_traced(&self, leaves: &mut #hidden::Inputs) -> #name<#(#traced),*> {
                match self { #(#to_traced)* }
            }
        }
    }
}
