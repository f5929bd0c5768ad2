"""First words that steer the target into writing varied conversations. It writes the rest itself."""


def _split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for line in text.strip().splitlines() for part in line.split("|"))


TOPICS = _split("""
    history | astronomy | cooking | football | music | films | travel | medicine | law | economics | gardening
    physics | chemistry | biology | geography | politics | religion | philosophy | art | architecture | television
    education | parenting | work | money | the weather | animals | cars | computers | the internet | video games
    literature | language | psychology | energy | farming | the sea | war | trade | elections | fashion | health
    basketball | tennis | ancient Rome | India | China | Africa | Canada | Australia | Europe | the United States
    business | marketing | statistics | machine learning | databases | transport | crime | theatre | climate
""")

CHAT = _split("""
    | Hi, | Hello! I | I'm | I need | I have | I want to | My | Can you | Could you help me | Please | Tell me
    Write a | Write a short story about | Write a poem about | Write an email to | Write an essay on | Draft a
    Create a | Describe | Explain | Explain how | Compare | List | Give me | Suggest | Provide | Design a | Plan a
    Imagine | You are a | Act as a | Suppose | Discuss | Analyze | Evaluate | What would you | What are some
    How can I | How do I | Should I | Rewrite this sentence | Classify the following | Is it true that | Your task
    I'm interested in {topic}. | I'm writing about {topic}. | Here is a question about {topic}: | In {topic},
""")

QUESTIONS = _split("""
    Who | Who was | Who is the | Who won | Who wrote | What | What is the | What was the | What does | When did
    When was | Where | Where is | Where did | Which | Why | Why do | How many | How long | How does | In what year
    who | what | when | where | how | which | why | A quiz on {topic}: | One question about {topic}. What
""")

CODE = _split("""
    Write a Python function | Write a Python program that | Write a JavaScript function | Write a C++ program
    Write a Java class | Write a SQL query | Write a bash script | Implement a | Create an HTML page | In Python,
    How do I implement | Fix the bug in this code: | Explain this code: | Given an array | Given a string
""")

MATHS = _split("""
    Solve | Solve for x: | Find the | Calculate | Compute | Simplify | Prove that | If | A store sells | A train
    A farmer has | There are {number} | {name} has {number} | {name} buys {number} | {name} earns ${number}
    {name} is {number} years old | {name} and | Every day, {name} | A class of {number} | A rectangle | A bag holds
    What is the probability | What is {number}% of | A company makes {number} | It takes {number} minutes
""")

NAMES = _split("Anna | Ben | Carlos | Dana | Emily | Frank | Grace | Hassan | John | Lily | Mark | Mei | Sarah | Tom")

PASSAGES = _split("""
    Write a news report about {topic}. | Write a long newspaper story, with names and quotes, about {topic}.
    Write an encyclopedia article on a subject from {topic}. | Write the biography of someone known in {topic}.
    Write a blog post about {topic}. | Write a letter to a colleague about {topic}. | Write a story about {topic}.
""")

# Continued without the chat template, these give prose that reads less like an assistant's.
DOCUMENTS = _split("""
    LONDON - | NEW YORK - | WASHINGTON - | Police said | A man who | A woman has | Officials | Scientists have | The
    The government | The company announced | On Monday, | Last year, | In 19 | In 18 | In 20 | The film | The song
    The series | The team | The city of | The first | Born in | According to | When | After | {name} | "I
""")

PROGRAMS = ("def", "class", "import", "function", "#include", "public class")

FOREIGN = {
    "German": _split(
        "Die | Der | Das ist | Ich habe | Wir müssen | Es gibt | Nach dem | Für die | Auch wenn | Sie hat"
    ),
    "French": _split("Le gouvernement a | Il y a | Nous avons | Je suis | Les enfants | Dans le | C'est une | Elle a"),
    "Spanish": _split("El gobierno | Los niños | Hay que | En el año | La ciudad de | Yo quiero | Cuando el | Es una"),
    "Italian": _split("Il governo | Questo è | Non sono | La città di | Abbiamo"),
}

# Text with no chat template starts with any token, and may be in any script.
PLAIN = ("The", "def", "近年来", "Die", "# ", "Правительство")

SUMMARIES = (
    "Summarize this text.\n\n{text}",
    "Summarize the following article in a few sentences:\n{text}",
    "{text}\n\nWhat are the main points?",
    "{text}\n\nWrite a short summary.",
    "Give me the gist of this: {text}",
    "Summary, please: {text}",
    "List the key facts in the passage below.\n\n{text}",
)

GROUNDED = (
    "{text}\n\nQuestion:",
    "{text}\n\n",
    "{text}\n",
    "Answer from the passage.\n\nPassage: {text}\n\nQuestion:",
    "Context:\n{text}\n\nUsing the context,",
)

EDITS = (
    "Fix any mistakes in this text:\n\n{text}",
    "Rewrite this to be more formal:\n{text}",
    "Make this shorter: {text}",
    "{text}\n\nExtract the names and numbers as JSON.",
)

CODE_EDITS = ("Add comments to this code:\n\n{text}", "What does this do?\n```\n{text}\n```", "Improve it:\n{text}")

TRANSLATIONS = (
    "Translate this from {source} into {target}:\n{text}",
    "Translate into {target}: {text}",
    "{source} to {target}, please: {text}",
    'How do you say "{text}" in {target}?',
    "{text}\n\nTranslate the {source} above to {target}.",
)

SYSTEMS = ("You are a helpful assistant.", "Answer briefly.", "You are an expert in {topic}.", "Think step by step.")
