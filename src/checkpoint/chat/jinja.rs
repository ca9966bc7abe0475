//! minijinja, set up to give what Jinja2 gives in transformers' environment.

use std::collections::BTreeMap;
use std::ffi::CString;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, filters};
use regex::regex;

use super::{methods, printing};
use crate::checkpoint::Keys;

const NAME: &str = "chat_template";

/// Far more steps than any conversation that fits a context takes.
const FUEL: u64 = 50_000_000;

/// Filters that take the place of operators, under names that no template can write.
const CONCATENATE: &str = "~";
const REMAINDER: &str = "%";

pub fn template_error(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

/// A template of transformers' as one of minijinja's.
pub fn translate(source: &str) -> String {
    let generation = regex!(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // The tag marks the assistant's tokens for training. All that shows of it here is its scope.
    generation.replace_all(&source, "${1}with${2}").into_owned()
}

/// minijinja has no hook for operators, so those that print values are replaced in its bytecode.
pub fn compile(source: &str) -> Result<Instructions<'_>, Error> {
    const UNCACHED: u8 = !0;
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&machinery::parse(source, NAME, syntax)?);
    let (mut instructions, _) = generator.finish();
    for place in 0.. {
        let Some(instruction) = instructions.get_mut(place) else { break };
        let filter = match instruction {
            Instruction::StringConcat => CONCATENATE,
            Instruction::Rem => REMAINDER,
            _ => continue,
        };
        *instruction = Instruction::ApplyFilter(filter, Some(2), UNCACHED);
    }
    Ok(instructions)
}

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&printing::text(value)?)?));
    environment
        .add_function("raise_exception", |why: String| Err::<String, _>(template_error(why)));
    environment.add_function("strftime_now", strftime_now);
    add_filters(&mut environment);
    add_tests(&mut environment);
    environment
}

pub fn render(environment: &Environment, source: &str, context: &Keys) -> Result<String, Error> {
    let instructions = compile(source)?;
    let context = Value::from(Serde(context));
    let blocks = BTreeMap::new();
    let mut text = String::new();
    let output = &mut machinery::make_string_output(&mut text);
    machinery::eval(environment, &instructions, context, &blocks, output, AutoEscape::None)?;
    Ok(text)
}

/// Most of these turn their value into text, which must be Python's text.
fn add_filters(environment: &mut Environment) {
    environment.add_filter("tojson", printing::tojson);
    environment.add_filter("string", |value: &Value| printing::text(value));
    environment.add_filter("safe", |value: &Value| printing::text(value));
    environment.add_filter(CONCATENATE, |left: &Value, right: &Value| {
        Ok::<_, Error>(printing::text(left)? + &printing::text(right)?)
    });
    environment.add_filter(REMAINDER, remainder);
    environment.add_filter("join", join);
    // What is not a number is zero unless a default is given.
    let or_zero = |default: Option<Value>, keywords: &Kwargs, zero: Value| {
        default.or((!keywords.has("default")).then_some(zero))
    };
    let int = move |state: &State, value: &Value, default, base, keywords: Kwargs| {
        filters::int(state, value, or_zero(default, &keywords, Value::from(0)), base, keywords)
    };
    let float = move |state: &State, value: &Value, default, keywords: Kwargs| {
        filters::float(state, value, or_zero(default, &keywords, Value::from(0.0)), keywords)
    };
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    let as_methods = ["capitalize", "lower", "replace", "upper"].map(|name| (name, name));
    for (filter, method) in as_methods.into_iter().chain([("trim", "strip")]) {
        let call = move |state: &mut State, value: &Value, args: Rest<Value>| {
            // `replace` prints its arguments too, but for the count.
            let print = |(place, arg): (usize, &Value)| match place {
                0 | 1 if method == "replace" => printing::text(arg).map(Value::from),
                _ => Ok(arg.clone()),
            };
            let args = args.iter().enumerate().map(print).collect::<Result<Vec<_>, _>>()?;
            methods::call(state, &printing::text(value)?.into(), method, &args)
        };
        environment.add_filter(filter, call);
    }
    environment.add_filter(
        "format",
        |state: &mut State, text: &Value, args: Rest<ValueOrKwargs>| {
            printf(state, text, &args.into_values())
        },
    );
}

/// Jinja2 asks what Python can do with a value, so a string is a sequence and `None` is not iterable.
fn add_tests(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    let is_collection =
        |value: &Value| matches!(value.kind(), Iterable | Map | Seq | String | Undefined);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

fn join(
    value: &Value,
    separator: Option<Value>,
    attribute: Option<Value>,
    keywords: Kwargs,
) -> Result<String, Error> {
    let separator = keywords.get::<Option<Value>>("d")?.or(separator).unwrap_or_default();
    let attribute = keywords.get::<Option<Value>>("attribute")?.or(attribute);
    keywords.assert_all_used()?;
    let path = attribute.map(|path| path.to_string());
    let print = |item: Value| {
        let mut steps = path.iter().flat_map(|path| path.split('.'));
        printing::text(&steps.try_fold(item, |item, step| match step.parse() {
            Ok(index) => item.get_item_by_index(index),
            Err(_) => item.get_attr(step),
        })?)
    };
    let items = value.try_iter()?.map(print).collect::<Result<Vec<_>, _>>()?;
    Ok(items.join(&printing::text(&separator)?))
}

/// On a string, `%` formats.
fn remainder(state: &mut State, left: Value, right: Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let args = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
        return printf(state, &left, &args);
    }
    state.env().compile_expression("left % right")?.eval(minijinja::context!(left, right))
}

fn printf(state: &mut State, text: &Value, args: &[Value]) -> Result<Value, Error> {
    let args = methods::printed(text.as_str().unwrap_or_default(), args)?;
    filters::format(state, text, minijinja::value::from_args::<(Rest<ValueOrKwargs>,)>(&args)?.0)
}

/// The local time through the C library, as Python's `datetime.now().strftime` gives it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let now = jiff::Timestamp::now();
    // Python fills in the microseconds itself, and its time has no zone.
    let format = regex!("%.").replace_all(format, |field: &regex::Captures| match &field[0] {
        "%f" => format!("{:06}", now.subsec_microsecond()),
        "%z" | "%Z" => String::new(),
        other => other.to_owned(),
    });
    let mut text = vec![0u8; 256 + 32 * format.len()];
    let format = CString::new(&*format).map_err(|error| template_error(error.to_string()))?;
    // SAFETY: zeros are a valid `tm`, the format ends in a zero, and `text` has the length given.
    let length = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::localtime_r(&now.as_second(), &mut time);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &time)
    };
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}
