// What the demo model can answer, with the settings that each prompt needs.

const WEATHER = {
  name: "get_weather",
  description: "Get the weather for a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

export const SUGGESTIONS = [
  { prompt: "Who are you?" },
  { prompt: "Paint me a picture", decoding: "diffusion" },
  { prompt: "Describe yourself in JSON", decoding: "causal" },
  { prompt: "How do you write?", enable_thinking: true },
  { prompt: "Repeat: paint it all at once" },
  { prompt: "What is the weather in Lisbon?", tools: [{ type: "function", function: WEATHER }] },
];
